"""Unpacks Debian's packages into a folder. Nothing is installed, and the machine's apt state is untouched."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def mirror() -> str:
    """The Debian archive that this machine's apt uses."""
    if not shutil.which("apt-get"):
        raise SystemExit("this check fetches packages with apt, so it needs a Debian machine")
    command = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    for uri in _output(*command).split():
        if uri.rstrip("/").endswith("/debian"):
            return uri
    raise SystemExit("apt's sources name no Debian mirror")


def _output(*command: str | Path, folder: Path | None = None) -> str:
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


class Archive:
    """Today's packages of some suites, of which the first is preferred. Downloads are kept in `folder`."""

    def __init__(self, folder: Path, architecture: str, *suites: str) -> None:
        self._folder = folder.absolute()
        state = self._folder / "apt"
        self._downloads = state / "archives"
        for name in ("lists/partial", "archives/partial", "empty"):
            (state / name).mkdir(parents=True, exist_ok=True)
        (state / "status").touch()
        sources = [f"deb [signed-by={KEYRING}] {mirror()} {suite} main\n" for suite in suites]
        (state / "sources.list").write_text("".join(sources))
        settings = {
            "Dir::State": state,
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
            "Dir::Etc::sourcelist": state / "sources.list",
            "Dir::Etc::sourceparts": state / "empty",
            "Dir::Etc::preferencesparts": state / "empty",
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "APT::Default-Release": suites[0],
            "APT::Sandbox::User": "root",  # apt's own user could not write here; without root this has no effect
            "Acquire::Languages": "none",
        }
        # A file, since only there can the machine's hooks be cleared: some of them empty the machine's own cache.
        lines = ["#clear APT::Update;", "#clear DPkg;", *(f'{key} "{value}";' for key, value in settings.items())]
        (state / "apt.conf").write_text("\n".join(lines) + "\n")
        self._options = ["--config-file", str(state / "apt.conf")]
        self._apt_get("update", "--error-on=any")

    def field(self, package: str, name: str) -> str | None:
        """Return a field of the version that apt would choose, or None if there is no such package."""
        command = ["apt-cache", *self._options, "show", "--no-all-versions", package]
        found = re.search(rf"^{name}: (.*)", subprocess.run(command, capture_output=True, text=True).stdout, re.M)
        return found[1] if found else None

    def download(self, packages: Sequence[str], dependencies: bool = False) -> list[Path]:
        """Return the packages' files, and delete the downloads of their other versions."""
        if dependencies:
            plan = self._apt_get("install", "--simulate", "--no-install-recommends", *packages, quiet="-q")
            packages = ["=".join(found) for found in re.findall(r"^Inst (\S+) \((\S+)", plan, re.M)]
        listing = self._apt_get("download", "--print-uris", *packages, folder=self._downloads / "partial")
        files = sorted(self._downloads / line.split()[1] for line in listing.splitlines())
        self._apt_get("download", *packages, folder=self._downloads)  # it passes over those that are there and whole
        for file in files:
            for other in set(self._downloads.glob(f"{file.name.partition('_')[0]}_*.deb")) - {file}:
                other.unlink()
        return files

    def _apt_get(self, *arguments: str, folder: Path | None = None, quiet: str = "-qq") -> str:
        return _output("apt-get", quiet, *self._options, *arguments, folder=folder)


def extract(files: Sequence[Path], root: Path) -> bool:
    """Make `root` hold these packages and no others. Returns False if it did already."""
    listing, wanted = root / ".packages", "".join(f"{file.name}\n" for file in files)
    if listing.exists() and listing.read_text() == wanted:
        return False
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir(parents=True)
    for file in files:
        subprocess.run(["dpkg-deb", "--extract", file, root], check=True)
    for name in ("bin", "lib", "lib64"):  # Debian keeps these under /usr, and base-files makes the links
        if (root / "usr" / name).is_dir() and not (root / name).exists():
            (root / name).symlink_to(Path("usr", name))
    listing.write_text(wanted)
    return True


def unpack(packages: Sequence[str], folder: Path, architecture: str = "amd64", suite: str = "unstable") -> Path:
    """Return a root folder that holds the packages and all they depend on."""
    root = folder.absolute() / "root"
    extract(Archive(folder, architecture, suite).download(packages, dependencies=True), root)
    return root
