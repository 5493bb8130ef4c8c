/* The fixed-point arithmetic that convert.c and kernels.cl share, so that they give the same bytes. */

#define BITS 14 /* of every weight */

#define GREY_RED 4899
#define GREY_GREEN 9617
#define GREY_BLUE 1868

/* BT.601, limited range: 1.164, 1.596, 0.392, 0.813 and 2.017. */
#define LUMA 19077
#define RED_V 26149
#define GREEN_U 6419
#define GREEN_V 13320
#define BLUE_U 33050

/* In the order of `LAYOUTS` in formats.py. */
enum { YUYV, NV12, BGR, RGB };
