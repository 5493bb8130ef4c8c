import io
import json
import random
import tracemalloc
import zipfile
from collections import Counter

import numpy as np
import pytest

from pydelegate.errors import InputError, StreamError
from pydelegate.simulator.engines import EngineChoice
from pydelegate.simulator.playback import replay
from pydelegate.streams.capture import load_capture, save_capture
from tests.support.mesa_models import CAPTURES

SOUND = CAPTURES / "conv3x3_grey.npz"
ODD_VALUES = [None, True, -1, 0, 1, 7, 4096, 1 << 31, 1 << 32, 1 << 70, 0.5, float("nan"), "", "manifest", [], {}, [1]]


@pytest.fixture
def parts():
    with np.load(SOUND) as file:
        arrays = dict(file)
    return json.loads(arrays.pop("manifest").tobytes()), arrays


def written(path, manifest, arrays):
    np.savez(path, manifest=np.frombuffer(json.dumps(manifest).encode(), np.uint8), **arrays)
    return path


def test_what_is_saved_is_what_is_loaded(parts):
    file = io.BytesIO()
    save_capture(load_capture(SOUND), file)
    file.seek(0)
    with np.load(file) as again:
        assert json.loads(again["manifest"].tobytes()) == parts[0] | {"chip": "rk3588"}
        assert all(np.array_equal(again[name], array) for name, array in parts[1].items())
    assert parts[0]["version"] == 1


def test_a_capture_from_before_versions_and_targets_opens(parts, tmp_path):
    manifest, arrays = parts
    del manifest["version"], manifest["target"]
    assert load_capture(written(tmp_path / "c.npz", manifest | {"evidence": "board-ci"}, arrays)).target is None


@pytest.mark.parametrize(
    "change", [{"target": ""}, {"target": None}, {"version": 1.0}, {"model": "caf\udce9"}, {"seconds": float("nan")}]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_manifest_as_other_writers_leave_it_opens(change, encoding, parts, tmp_path):
    manifest, arrays = parts
    text = json.dumps(manifest | change).encode(encoding)
    np.savez(tmp_path / "c.npz", manifest=np.frombuffer(text, np.uint8), **arrays)
    capture = load_capture(tmp_path / "c.npz")
    assert capture.model == (manifest | change)["model"]
    save_capture(capture, io.BytesIO())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, a: m.update(version=2), "a newer pydelegate"),
        (lambda m, a: m.pop("jobs"), "missing required field `jobs`"),
        (lambda m, a: m.update(version=2, jobs="laid out anew"), "a newer pydelegate"),
        (lambda m, a: m["buffers"][1].update(size="12"), r"Expected `int`, got `str` - at `\$.buffers\[1\].size`"),
        (lambda m, a: m["outputs"][0].update(dtype="object"), r"'object' - at `\$.outputs\[0\].dtype`"),
        (lambda m, a: m.update(jobs=[]), "no jobs"),
        (lambda m, a: m["jobs"][0]["tasks"][0].update(words=9999), "of a task at .* lie in no buffer"),
        (lambda m, a: m["jobs"][0]["tasks"][0].update(words=1 << 26), "limit of 33554432 commands"),
        (lambda m, a: m["buffers"][1].update(address=m["buffers"][0]["address"]), "overlap"),
        (lambda m, a: m["buffers"][-1].update(size=1 << 31), "limit of 1024 MiB"),
        (lambda m, a: m["outputs"][0].update(address=1 << 31), "of an output at .* lie in no buffer"),
        (lambda m, a: m["outputs"][0].update(tolerance=float("inf")), "not a finite number"),
        (lambda m, a: a.pop("output"), "no array 'output'"),
        (lambda m, a: a.update(output=a["output"][1:]), "unlike what the manifest says"),
        (lambda m, a: a.update(output=np.array([print], object)), "unlike what the manifest says"),
    ],
)
def test_each_fault_is_named(change, message, parts, tmp_path):
    change(*parts)
    with pytest.raises(InputError, match=message):
        load_capture(written(tmp_path / "c.npz", *parts))


@pytest.mark.parametrize(
    "content", [b"", b"hello", SOUND.read_bytes()[:2000], None], ids=["empty", "text", "cut", "folder"]
)
def test_another_kind_of_file(content, tmp_path):
    path = tmp_path / "c.npz"
    path.mkdir() if content is None else path.write_bytes(content)
    with pytest.raises(InputError, match="c.npz"):
        load_capture(path)


@pytest.mark.parametrize("member", ["manifest", "buffer0"])
def test_an_array_that_claims_to_be_huge_is_never_unpacked(member, tmp_path):
    with zipfile.ZipFile(SOUND) as sound, zipfile.ZipFile(tmp_path / "c.npz", "w", zipfile.ZIP_DEFLATED) as bomb:
        for name in sound.namelist():
            with bomb.open(name, "w") as file:
                if name == f"{member}.npy":
                    header = {"descr": "|u1", "fortran_order": False, "shape": (1 << 34,)}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(bytes(1 << 24) if name == f"{member}.npy" else sound.read(name))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="limit|unlike"):
            load_capture(tmp_path / "c.npz")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_header_that_numpy_would_repair_is_damage(tmp_path):
    with zipfile.ZipFile(SOUND) as sound, zipfile.ZipFile(tmp_path / "c.npz", "w") as mutant:
        for name in sound.namelist():
            mutant.writestr(name, sound.read(name).replace(b",), } ", b"L,), }", 1))
    with pytest.raises(InputError, match="damaged"):
        load_capture(tmp_path / "c.npz")


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def damaged(content, chance, reach=None):
    content = bytearray(content)
    for _ in range(chance.randint(1, 3)):
        content[chance.randrange(reach or len(content))] = chance.randrange(256)
    return bytes(content[: chance.randrange(len(content))] if chance.random() < 0.1 else content)


def mutate(path, manifest, arrays, seed):
    """In turn: the manifest's values, the zip's bytes, and one array's bytes inside a sound zip."""
    chance = random.Random(seed)
    if seed % 3 == 0:
        manifest = json.loads(json.dumps(manifest))
        node, key = chance.choice(list(places(manifest)))
        node[key] = chance.choice(ODD_VALUES)
        written(path, manifest, arrays)
    elif seed % 3 == 1:
        path.write_bytes(damaged(SOUND.read_bytes(), chance))
    else:
        with zipfile.ZipFile(SOUND) as sound, zipfile.ZipFile(path, "w") as mutant:
            victim = chance.choice(sound.namelist())
            for name in sound.namelist():
                content = sound.read(name)
                mutant.writestr(name, damaged(content, chance, chance.choice([80, 800])) if name == victim else content)


def fate(path):
    try:
        replay(load_capture(path), EngineChoice("native"))
    except (InputError, StreamError) as error:
        assert "\n" not in str(error)
        return type(error)
    return "ran"


@pytest.mark.filterwarnings("error")
def test_a_mutated_capture_ends_in_a_result_or_a_clean_error(parts, tmp_path):
    fates = Counter()
    for seed in range(1500):
        mutate(tmp_path / "c.npz", *parts, seed)
        fates[fate(tmp_path / "c.npz")] += 1
    assert set(fates) == {"ran", InputError, StreamError}
