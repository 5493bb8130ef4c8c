"""What runs inside the guest, where this package is `guest`."""

DEMO_ARGUMENTS = ["classify", "--json", "-i", "images/grace_hopper.jpg"]
DEMO_ARGUMENTS += ["-m", "models/mobilenet_v1_1.0_224_quant.tflite", "-l", "models/labels_mobilenet_quant_v1_224.txt"]
