"""Puts together the guest: Debian's arm64 kernel, the rocket module, a Python, and this checkout's package."""

import itertools
import lzma
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from importlib.metadata import requires
from pathlib import Path

from interop.debian import Archive, extract
from interop.real_kernel.toolbox import Toolbox

ROOT = Path(__file__).resolve().parents[2]
GUEST_SCRIPTS = Path(__file__).with_name("guest")
SUITES = ("stable-backports", "stable")
OLD_SOURCE = "linux-source-7.2"  # the last whose rocket has the use-after-free
_NEEDED_OPTIONS = ("DRM_ACCEL", "ROCKCHIP_IOMMU", "RESET_SIMPLE")
_SHARING_MODULES = ("virtio_mmio", "9pnet_virtio", "9p")
_MOUNT_POINTS = ("proc", "sys", "dev", "tmp", "app", "shared")
_PLATFORMS = ["manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 42))]


class Guest:
    """Everything is kept under `folder`, and fetched or built again only when Debian or the checkout has changed."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.root, self.app = folder, folder / "root", folder / "app"
        self._archive = Archive(folder / "arm64", "arm64", *SUITES)
        self._unpack_kernel()
        self._unpack_tools()
        self._unpack_system()
        self._install_dependencies()
        self._install_package()

    def _unpack_kernel(self) -> None:
        depends = self._archive.field("linux-image-arm64", "Depends") or ""
        found = re.search(r"linux-image-(\d\S*)-arm64 \(= (\S+)\)", depends)
        if not found:
            raise SystemExit(f"cannot tell the kernel's version from linux-image-arm64, which depends on {depends!r}")
        self.release, version = found.groups()
        self._source = f"linux-source-{'.'.join(self.release.split('.')[:2])}={version}"
        parts = [f"linux-{part}-{self.release}-arm64" for part in ("base", "binary-unsigned", "modules")]
        extract(self._archive.download(parts), self.folder / "kernel")
        self._modules = self.folder / f"kernel/usr/lib/modules/{self.release}-arm64"
        self.kernel = self._modules / "vmlinuz.unsigned"
        options = (self._modules / "config").read_text().splitlines()
        if missing := [name for name in _NEEDED_OPTIONS if f"CONFIG_{name}=y" not in options]:
            raise SystemExit(f"Debian's Linux {self.release} is built without {', '.join(missing)}")

    def _unpack_tools(self) -> None:
        headers = [f"linux-headers-{self.release}-{part}" for part in ("arm64", "common")]
        compiler = re.search(r"gcc-\d+", self._archive.field(headers[0], "Depends") or "")
        if not compiler:
            raise SystemExit(f"{headers[0]} does not say which compiler it needs")
        programs = [f"{compiler[0]}-aarch64-linux-gnu", f"linux-kbuild-{self.release}", "make"]
        programs += ["qemu-system-arm", "device-tree-compiler", "cpio", "python3-minimal"]
        machine = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
        files = Archive(self.folder / machine, machine, *SUITES).download(programs, dependencies=True)
        extract(files + self._archive.download(headers), self.folder / "tools")
        self.tools = Toolbox(self.folder / "tools")
        self._compiler = self.tools.path(f"aarch64-linux-gnu-{compiler[0]}")

    def _unpack_system(self) -> None:
        packages = ["python3", "libpython3-dev", "libstdc++6", "busybox-static", "dash", "coreutils"]
        if extract(self._archive.download(packages, dependencies=True), self.root):
            shutil.rmtree(self.app, ignore_errors=True)  # it was made for that Python
        self._python = (self.root / "usr/bin/python3").readlink().name
        for name in _MOUNT_POINTS:
            (self.root / name).mkdir(exist_ok=True)
        self._compile_bytecode(self.root / "usr/lib" / self._python, "timestamp")

    def _install_dependencies(self) -> None:
        wanted = [each for each in requires("pydelegate") or [] if "extra ==" not in each]
        folder, listing = self.app / "dependencies", self.app / "dependencies.txt"
        if listing.exists() and listing.read_text().splitlines() == wanted:
            return
        shutil.rmtree(folder, ignore_errors=True)
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary", ":all:"]
        command += ["--target", str(folder), "--python-version", self._python.removeprefix("python")]
        self.tools.run(*command, *(f"--platform={platform}" for platform in _PLATFORMS), *wanted)
        self._compile_bytecode(folder, "unchecked-hash")
        listing.write_text("\n".join(wanted))

    def _install_package(self) -> None:
        """The C parts are for the stable ABI, so this machine's Python can build them with the guest's headers."""
        binaries, checkout = self.app / "binaries", self.app / "checkout"
        compiler = shlex.join([str(self._compiler), f"--sysroot={self.root}"])
        flags = shlex.join(["-O2", f"-I{self.root / 'usr/include' / self._python}"])
        command = [
            sys.executable,
            "setup.py",
            "build_ext",
            "--build-lib",
            binaries,
            "--build-temp",
            self.app / "objects",
        ]
        self.tools.run(*command, folder=ROOT, CC=compiler, CFLAGS=flags, LDSHARED=f"{compiler} -shared")
        shutil.rmtree(checkout, ignore_errors=True)
        for source in (ROOT / "pydelegate", ROOT / "models", ROOT / "images", GUEST_SCRIPTS):
            shutil.copytree(source, checkout / source.name, ignore=shutil.ignore_patterns("*.so*", "__pycache__"))
        shutil.copytree(binaries, checkout, dirs_exist_ok=True)
        self._compile_bytecode(checkout, "unchecked-hash")

    def _compile_bytecode(self, folder: Path, invalidation: str) -> None:
        """Here, since the guest would take fifty times as long. Some packages ship files that do not compile."""
        script = "import compileall, py_compile, sys; mode = py_compile.PycInvalidationMode[sys.argv[2]]; "
        script += "compileall.compile_dir(sys.argv[1], quiet=2, invalidation_mode=mode)"
        mode = invalidation.upper().replace("-", "_")
        self.tools.run(
            self.tools.path(self._python), "-c", script, folder, mode, PYTHONHOME=str(self.tools.root / "usr")
        )

    def driver(self) -> Path:
        """Build the rocket module of the guest's own kernel, which Debian leaves out."""
        return self._build_module(self._archive.download([self._source])[0])

    def old_driver(self) -> Path | None:
        """Build the rocket module of Linux 7.2 for the guest's kernel, or return None if Debian no longer has it."""
        for suites in (SUITES, ("unstable",)):
            archive = self._archive if suites == SUITES else Archive(self.folder / "unstable", "arm64", *suites)
            if archive.field(OLD_SOURCE, "Version"):
                # A function that it calls has since moved to a header of its own.
                return self._build_module(archive.download([OLD_SOURCE])[0], "KCFLAGS=-include drm/drm_timeout.h")
        return None

    def _build_module(self, source: Path, *settings: str) -> Path:
        folder = self.tools.root / "modules" / source.stem.replace("~", "-")  # it goes when the headers change
        if not (folder / "rocket.ko").exists():
            _extract_rocket(source, folder)
            headers = self.tools.root / f"usr/src/linux-headers-{self.release}"
            command = ["make", "-C", f"{headers}-common", f"O={headers}-arm64", f"M={folder}", *settings]
            self.tools.run(*command, "CONFIG_DRM_ACCEL_ROCKET=m", "CONFIG_DEBUG_INFO_BTF_MODULES=", "modules")
        return folder / "rocket.ko"

    def write_initramfs(self, driver: Path, folder: Path) -> Path:
        """Pack busybox, the init script, and the modules, numbered in the order in which they must be loaded."""
        tree = folder / "initramfs"
        (tree / "modules").mkdir(parents=True)
        shutil.copy(self.root / "usr/bin/busybox", tree)
        shutil.copy(GUEST_SCRIPTS / "init", tree)
        for index, (name, content) in enumerate(self._modules_in_order(driver).items()):
            (tree / "modules" / f"{index:02}-{name}.ko").write_bytes(content)
        names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
        archive = folder / "initramfs.cpio"
        archive.write_bytes(self.tools.run("cpio", "--create", "--format=newc", folder=tree, feed=names.encode()))
        return archive

    def _modules_in_order(self, driver: Path) -> dict[str, bytes]:
        files = {path.name.partition(".")[0].replace("-", "_"): path for path in self._modules.rglob("*.ko.xz")}
        ordered: dict[str, bytes] = {}

        def add(name: str, content: bytes) -> None:
            (needed,) = re.findall(rb"\0depends=([^\0]*)", content)
            for other in filter(None, needed.decode().replace("-", "_").split(",")):
                if other not in ordered:
                    add(other, lzma.decompress(files[other].read_bytes()))
            ordered[name] = content

        for name in _SHARING_MODULES:
            if name in files:  # otherwise it is built in
                add(name, lzma.decompress(files[name].read_bytes()))
        add("rocket", driver.read_bytes())
        return ordered


def _extract_rocket(package: Path, folder: Path) -> None:
    """Copy the driver's files out of the tarball inside a source package, and read no further."""
    folder.mkdir(parents=True, exist_ok=True)
    command = ["dpkg-deb", "--fsys-tarfile", package]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as unpacking:
        outer = tarfile.open(fileobj=unpacking.stdout, mode="r|")  # noqa: SIM115
        tarball = next(entry for entry in outer if re.search(r"linux-source-[\d.]+tar\.xz$", entry.name))
        with tarfile.open(fileobj=outer.extractfile(tarball), mode="r|xz") as sources:
            for is_rocket, entries in itertools.groupby(sources, lambda entry: "/drivers/accel/rocket/" in entry.name):
                if is_rocket:
                    for entry in filter(tarfile.TarInfo.isfile, entries):
                        (folder / Path(entry.name).name).write_bytes(sources.extractfile(entry).read())
                    return
