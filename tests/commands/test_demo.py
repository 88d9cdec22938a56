import io
import os
import re

import numpy as np
import pytest
from PIL import Image
from support.daemons import GPU_PROVIDERS, NO_DRIVER, PROVIDERS

import vkfuse as vf
from vkfuse_daemon.commands.demo import images

GREY = images.synthetic(1, 24, 40)[0]
RGB = np.dstack([GREY] * 3)


def demo(run, *arguments, **options):
    return run("vkfuse_daemon", "demo", *arguments, **options)


def picture(values, kind="PNG", mode=None, **options):
    file = io.BytesIO()
    Image.fromarray(values).convert(mode).save(file, kind, **options)
    return file.getvalue()


def npy(values):
    file = io.BytesIO()
    np.save(file, values)
    return file.getvalue()


def test_without_files_it_runs_on_every_provider_that_starts(run):
    done = demo(run, plugins=["absent"])
    assert done.returncode == 0, done.stdout + done.stderr
    assert "synthetic" in done.stdout
    assert "4 worker processes" in done.stdout
    assert re.search("absent was not run: .*its card is unplugged", done.stdout)
    assert ("llvmpipe" in done.stdout) == ("software device" in done.stdout)
    for name in PROVIDERS:
        for kind in ("image_normalize", "covariance", "power_step", "explained_variance"):
            assert re.search(f"x {kind} .* on {name}\n", done.stdout)
    found = re.findall(r"They explain ([\d.]+)%.*eigvalsh: ([\d.]+)%", done.stdout)
    assert len(found) >= len(PROVIDERS)
    assert all(float(ours) == pytest.approx(float(exact), abs=0.11) for ours, exact in found)


def test_without_a_driver_it_runs_on_the_cpu_and_says_why(run, tmp_path):
    np.save(tmp_path / "a.npy", GREY)
    done = demo(run, "a.npy", **NO_DRIVER)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(re.search(f"{name} was not run: .*no Vulkan driver works", done.stdout) for name in GPU_PROVIDERS)
    assert done.stdout.endswith("Every answer was right on cpu.\n")


def test_files_of_several_sizes_and_names_leave_a_running_daemon_alone(run, start_daemon, tmp_path):
    start_daemon()
    resident = vf.asarray([1, 2, 3]) + 1
    vf.eval(resident)
    before = vf.stats()
    files = {
        "[bold]ü a.png": picture(RGB),
        "\x1b[2J.npy": npy(np.full((2, 9, 17), 0.7)),
        os.fsdecode(b"\xff.png"): picture(30000 + GREY.astype(np.uint16)),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    done = demo(run, "--provider", "cpu", *files)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[bold]ü a.png: 1 grey image of 40x24" in done.stdout
    assert r"'\x1b[2J.npy': 2 grey images of 17x9" in done.stdout
    assert r"'\udcff.png'" in done.stdout
    assert "34 patches" in done.stdout
    assert vf.stats()["plans_run"] == before["plans_run"]
    assert resident.tolist() == [2, 3, 4]


@pytest.mark.parametrize(("nbytes", "stages_right"), [(4 * GREY.size, 0), (4 * 64 * 64, 1), (4, 2)])
def test_a_wrong_answer_in_any_stage_fails(run, tmp_path, nbytes, stages_right):
    np.save(tmp_path / "a.npy", GREY)
    done = demo(run, "a.npy", "--provider", "skewed", plugins=["skewed"], SKEWED_NBYTES=str(nbytes))
    assert done.returncode == 1
    assert re.findall(r"allowed: (\w+)", done.stdout) == ["ok"] * stages_right + ["WRONG"]


def test_a_named_provider_that_cannot_start_fails(run):
    done = demo(run, "--provider", "nonesuch")
    assert done.returncode == 1
    assert "unknown provider 'nonesuch'" in done.stdout


@pytest.mark.parametrize(("name", "cause"), [("gone.png", "No such file"), ("one.npy", "at least two patches")])
def test_unusable_input_ends_with_one_line(run, tmp_path, name, cause):
    np.save(tmp_path / "one.npy", GREY[:9, :15])
    done = demo(run, name)
    assert done.returncode == 1
    assert re.fullmatch(f"vkfuse: .*{cause}.*\n", done.stderr)


GOOD = {
    "grey": (picture(GREY), [GREY]),
    "grey and alpha": (picture(GREY, mode="LA"), [GREY]),
    "RGB": (picture(RGB), [GREY]),
    "RGBA": (picture(RGB, mode="RGBA"), [GREY]),
    "CMYK": (picture(RGB, "TIFF", "CMYK"), [GREY]),
    "palette": (picture(GREY, mode="P", transparency=bytes(range(256))), [GREY]),
    "1-bit": (picture(GREY > 128), [255 * (GREY > 128)]),
    "16-bit": (picture(GREY * np.uint16(257)), [GREY * 257.0]),
    "float": (picture(GREY / np.float32(256), "TIFF"), [GREY / 256]),
    "pages": (picture(GREY, "TIFF", save_all=True, append_images=[Image.fromarray(GREY.T)]), [GREY, GREY.T]),
    "big-endian columns": (npy(np.asfortranarray(GREY, ">i4")), [GREY]),
    "bool": (npy(GREY > 128), [GREY > 128]),
    "height, width, 1": (npy(GREY[..., None]), [GREY]),
    "height, width, 3": (npy(RGB), [GREY]),
    "stack": (npy([GREY, ~GREY]), [GREY, ~GREY]),
    "channels last": (npy([RGB, ~RGB]), [GREY, ~GREY]),
    "channels first": (npy([[GREY, ~GREY]] * 2), [GREY, ~GREY] * 2),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", GOOD)
def test_a_file_is_read_as_grey_images(tmp_path, kind):
    content, expected = GOOD[kind]
    (tmp_path / "file").write_bytes(content)
    loaded = [image for stack in images.load(tmp_path / "file") for image in stack]
    for image, wanted in zip(loaded, expected, strict=True):
        assert image.dtype in (np.uint8, np.float32)
        np.testing.assert_allclose(image, wanted, rtol=1e-6)


BAD = {
    "empty file": (b"", "neither a .npy file nor a picture"),
    "text": (b"1,2,3\n", "neither a .npy file nor a picture"),
    "cut picture": (picture(RGB)[:200], "truncated"),
    "cut array": (npy(GREY)[:200], "read|reshape"),
    "tiny": (picture(GREY[:1, :1]), "1x1 pixels"),
    "vector": (npy(GREY[0]), "2 to 4 dimensions"),
    "five axes": (npy(GREY[None, None, None]), "2 to 4 dimensions"),
    "no images": (npy(np.zeros((0, 8, 8))), "no pixels"),
    "complex": (npy(GREY * 1j), "complex128"),
    "objects": (npy(GREY.astype(object)), "Object arrays"),
    "NaN": (npy(np.where(GREY > 128, np.nan, 0)), "NaN"),
    "huge values": (npy(GREY * 1e300), "float32"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_is_named_with_the_cause(tmp_path, kind):
    content, cause = BAD[kind]
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(images.BadInput, match=f"/file: .*({cause})"):
        images.load(tmp_path / "file")
