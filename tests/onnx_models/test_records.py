"""The records that a user's processes share, and the digests of files."""

import hashlib
import mmap
import os
import time

import numpy as np
import onnx
import pytest
from small_models import assert_close, dense_model, normal

from vkfuse._sharing import code_version, file_digests, records
from vkfuse._sharing.file_digests import file_digest
from vkfuse._sharing.records import Records
from vkfuse.onnx import InferenceSession, InvalidModel
from vkfuse.onnx._programs.formulas import FormulaWriter
from vkfuse_plan.symbols import Formulas, largest

# Far more than a tick of the kernel's clock.
SETTLING_S = 0.1


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VKFUSE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / f"records-{os.geteuid()}"


@pytest.fixture
def hashed(monkeypatch):
    """The files that have been read for their digests."""
    seen, real = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, name: seen.append(file.name) or real(file, name))
    monkeypatch.setattr(file_digests, "_file_system", lambda _: "ext4")
    return seen


def settle(monkeypatch):
    monkeypatch.setattr(file_digests, "SETTLING_S", SETTLING_S)
    time.sleep(SETTLING_S * 1.5)


def rewrite(path, content):
    """In place, with its size and its mtime."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_ino) == (before.st_size, before.st_ino)


def test_a_record_that_is_cut_short_renamed_or_of_another_type_is_missing(folder):
    Records().write("a", [1, 2])
    (first,) = folder.iterdir()
    assert Records().read("a", list[int]) == [1, 2] and Records().read("a", str) is None
    Records().write("b", [3])
    (second,) = set(folder.iterdir()) - {first}
    second.write_bytes(content := first.read_bytes())
    assert Records().read("b", list[int]) is None
    for length in 0, 10, len(content) - 1:
        first.write_bytes(content[:length])
        assert Records().read("a", list[int]) is None


def test_what_others_can_write_is_not_read(folder):
    Records().write("a", 1)
    for each in folder, *folder.iterdir():
        mode = each.stat().st_mode
        assert not mode & 0o077
        each.chmod(mode | 0o020)
        assert Records().read("a", int) is None
        each.chmod(mode)
        if os.geteuid() == 0:
            os.chown(each, 12345, -1)
            assert Records().read("a", int) is None
            os.chown(each, 0, -1)
    assert Records().read("a", int) == 1
    folder.symlink_to(folder.rename(folder.with_name("moved")))
    assert Records().read("a", int) is None


def test_without_a_folder_nothing_is_kept_and_nothing_fails(folder):
    folder.parent.write_text("a file")
    with Records().one_at_a_time("task", "a", 1):
        Records().write("a", 1)
    assert Records().read("a", int) is None


def test_a_stuck_process_is_not_waited_for_for_ever(folder):
    with Records().one_at_a_time("task", "a", 1), Records().one_at_a_time("task", "a", 0.1):
        pass


@pytest.mark.parametrize(("bound", "value"), [("MAX_COUNT", 3), ("MAX_NBYTES", 3500), ("MAX_AGE_S", 450)])
def test_the_least_recently_used_go(folder, monkeypatch, bound, value):
    shared, seen = Records(), set()
    for number in range(4):
        shared.write(str(number), bytes(1000))
        (new,) = set(folder.iterdir()) - seen
        os.utime(new, (then := time.time() - 200 * (5 - number), then))
        seen.add(new)
    shared.read("0", bytes)
    monkeypatch.setattr(records, bound, value)
    monkeypatch.setattr(records, "_SLACK", 0)
    shared.write("4", bytes(1000))
    assert [number for number in range(5) if shared.read(str(number), bytes)] == [0, 3, 4]


def test_a_process_whose_code_has_been_replaced_records_nothing(folder, monkeypatch):
    shared = Records()
    monkeypatch.setattr(code_version, "IMPORTED_AT_NS", 0)
    shared.write("a", 1)
    assert shared.read("a", int) is None and code_version.code_version.__wrapped__() != shared.version


def test_a_file_is_read_until_it_is_old_and_then_once(folder, hashed, tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(b"old")
    os.utime(path, (0, 0))
    monkeypatch.setattr(file_digests, "SETTLING_S", 3600)
    digests = [file_digest(path, Records()) for _ in range(2)]
    assert len(hashed) == 2
    settle(monkeypatch)
    digests += [file_digest(path, Records()) for _ in range(3)]
    assert len(hashed) == 3 and set(digests) == {hashlib.sha256(b"old").hexdigest()}
    rewrite(path, b"new")
    assert file_digest(path, Records()) == hashlib.sha256(b"new").hexdigest()


def test_a_file_on_a_network_is_always_read(folder, hashed, tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(b"old")
    settle(monkeypatch)
    monkeypatch.setattr(file_digests, "_file_system", lambda _: "nfs4")
    assert file_digest(path, Records()) == file_digest(path, Records()) and len(hashed) == 2


def test_a_write_through_an_open_mapping_is_noticed(folder, tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(b"old")
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        for content in b"one", b"two":
            mapped[:] = content
            settle(monkeypatch)
            assert file_digest(path, Records()) == hashlib.sha256(content).hexdigest()


@pytest.mark.parametrize("is_external", [False, True])
def test_a_model_that_is_rewritten_in_place_is_another(start_daemon, tmp_path, monkeypatch, is_external):
    start_daemon(cache_dir=tmp_path / "cache")
    (model, old), (other, new), x = dense_model(0), dense_model(1), normal(2, 64)
    onnx.save(model, path := tmp_path / "dense.onnx", save_as_external_data=is_external, location="weights")
    settle(monkeypatch)
    for _ in range(2):
        assert_close(InferenceSession(path).run(None, {"x": x}), [x @ old])
    rewrite(*((tmp_path / "weights", new.tobytes()) if is_external else (path, other.SerializeToString())))
    assert_close(InferenceSession(path).run(None, {"x": x}), [x @ new])


def test_a_record_does_not_excuse_faulty_external_data(start_daemon, tmp_path):
    start_daemon(cache_dir=tmp_path / "cache")
    (path := tmp_path / "inside" / "dense.onnx").parent.mkdir()
    onnx.save(dense_model()[0], path, save_as_external_data=True, location="weights")
    InferenceSession(path)
    outside = (data := path.with_name("weights")).rename(tmp_path / "weights")
    with pytest.raises(FileNotFoundError, match="which is missing"):
        InferenceSession(path)
    data.symlink_to(outside)
    with pytest.raises(InvalidModel, match="outside the model's folder"):
        InferenceSession(path)


def test_formulas_as_data_give_what_their_code_gives():
    formulas, writer = Formulas(), FormulaWriter(2)
    a, b = formulas.variable([7, 100, 31]), formulas.variable([3, 9, 50])
    results = [(a * 4 - b) // b, -a % 5, largest([a, b + -2]), (a + b).bit_length(), a * b // a]
    assert a > 2 and a != b and not b >= 9 and a <= 12 and not a == 11 and b < a  # noqa: SIM201
    writer.take_over(dict(zip(formulas.parameters, [0, 1], strict=True)), formulas.lines)
    registers, evaluate = list(map(writer.register, results)), formulas.compile(results)
    for case in np.ndindex(15, 15):
        values = writer.formulas().evaluate(case)
        assert (values and tuple(values[each] for each in registers)) == evaluate(*case)
