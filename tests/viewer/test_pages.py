"""Tests the viewer page, the playground and the VRM example in Chromium."""

import base64
import json
from dataclasses import replace

import av
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from gestures.motion.formats.files import read_motion
from gestures.motion.retargeting.humanoid import to_humanoid
from gestures.pipeline import output
from gestures.speech.audio.waveform import Audio, decode_audio
from gestures.viewer import video
from gestures.viewer.formats import encode_preview
from gestures.viewer.scene import make_scene
from tests.motion.characters import make_character, pack_glb, unpack_glb
from tests.motion.players import require_js_tools
from tests.support import get_synthetic_take, wait_until
from tests.viewer.support import (
    API_KEY,
    HTML_INJECTION,
    ONSET_SECONDS,
    SAMPLE_RATE,
    compute_shirt_mask,
    get_raised_arm_side,
    make_sync_signal,
    take_screenshot,
)

expect.set_options(timeout=60_000)


def open_preview(page, tmp_path, motion, *preview_arguments):
    (path := tmp_path / "page.html").write_bytes(encode_preview(motion, "html", *preview_arguments))
    page.context.set_offline(True)
    page.goto(path.as_uri())
    return page.locator("canvas")


def seek_player(page, time):
    page.locator("#seek-bar").fill(f"{time:g}")
    expect(page.locator("#current-time")).to_have_text(f"0:{time:04.1f}")


def test_page_seeks_orbits_and_plays_offline(page, tmp_path):
    motion, tone = make_sync_signal()
    words = [(HTML_INJECTION, 0.2, 0.8), ("up", 1, 1.5)]
    canvas = open_preview(page, tmp_path, motion, Audio(tone, SAMPLE_RATE), words, HTML_INJECTION)
    expect(page.locator("figcaption")).to_have_text(HTML_INJECTION)
    assert page.title() == HTML_INJECTION
    seek_player(page, 0.5)
    expect(page.locator("#caption .active")).to_have_text(HTML_INJECTION)
    assert not page.locator("img").count()

    seek_player(page, 0.9)
    for expected in (0, 0, 1):
        page.keyboard.press("ArrowRight")
        assert get_raised_arm_side(take_screenshot(canvas)) == expected
    page.mouse.move(300, 100)
    page.mouse.down()
    page.mouse.move(300 + canvas.bounding_box()["height"] * np.pi / 5, 100)
    page.mouse.up()
    assert get_raised_arm_side(take_screenshot(canvas)) == -1
    initial_area = compute_shirt_mask(take_screenshot(canvas)).sum()
    page.get_by_text("Close-up").click()
    assert compute_shirt_mask(take_screenshot(canvas)).sum() > 2 * initial_area

    page.get_by_label("Play").click()
    expect(page.locator("#current-time")).to_have_text("0:02.0")
    expect(page.get_by_label("Play")).to_be_visible()
    played_from = page.locator("audio").evaluate("(audio) => audio.ended && audio.played.start(0)")
    assert played_from == pytest.approx(1, abs=0.05)


def test_browser_decodes_audio_without_time_offset(page, tmp_path):
    motion, tone = make_sync_signal()
    open_preview(page, tmp_path, motion, Audio(tone, SAMPLE_RATE))
    onset = page.evaluate("""async () => {
        const text = atob(JSON.parse(data.textContent).audio);
        const bytes = Uint8Array.from(text, (character) => character.charCodeAt(0));
        const decoded = await new OfflineAudioContext(1, 1, 48000).decodeAudioData(bytes.buffer);
        return decoded.getChannelData(0).findIndex((sample) => sample > 0.2) / 48000;
    }""")
    assert onset == pytest.approx(ONSET_SECONDS, abs=0.003)


def test_page_and_video_render_the_same_image(page, tmp_path):
    motion = replace(get_synthetic_take().motion[38:44], fps=10)
    page.set_viewport_size({"width": 480, "height": 421})
    canvas = open_preview(page, tmp_path, motion)
    seek_player(page, 0.3)
    page_image = take_screenshot(canvas)
    planes = list(video.render_frames(make_scene(motion, None, (), "")))[3]
    frame = av.VideoFrame.from_ndarray(planes, "yuv420p").to_image(src_colorspace="ITU709")
    video_image = np.asarray(frame.resize(page_image.shape[1::-1], Image.Resampling.BOX))
    assert (compute_shirt_mask(page_image) & compute_shirt_mask(video_image)).sum() > 0.9 * (
        compute_shirt_mask(page_image) | compute_shirt_mask(video_image)
    ).sum()
    assert np.abs(page_image.astype(int) - video_image)[compute_shirt_mask(page_image)].mean() < 6
    page.get_by_label("Play").click()  # Without audio, the player uses the system clock.
    expect(page.locator("#current-time")).to_have_text("0:00.6")


def submit_api_key(page, key=API_KEY):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def drop_files(page, *paths):
    files = [[path.name, base64.b64encode(path.read_bytes()).decode()] for path in paths]
    page.evaluate(
        """(files) => {
            const dataTransfer = new DataTransfer();
            for (const [name, text] of files) {
                const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
                dataTransfer.items.add(new File([bytes], name));
            }
            views.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }""",
        files,
    )


def download_motion(page, format, button="Download"):
    page.get_by_label("Format").select_option(format)
    with page.expect_download() as download_info:
        page.get_by_role("button", name=button).click()
    return download_info.value


def test_playground_compares_models_and_downloads_displayed_motion(
    page, server, speech_stem, tmp_path
):
    page.goto(server.address)
    expect(page.locator("#status")).to_contain_text("needs an API key")
    submit_api_key(page, "wrong")
    expect(page.locator("#status")).to_contain_text("key is wrong")
    submit_api_key(page)
    expect(page.locator("#status")).to_contain_text("Drop a recording")
    page.locator("#audio").set_input_files({"name": "x", "mimeType": "audio/wav", "buffer": b"no"})
    expect(page.locator("#status.error")).to_contain_text("audio: ")

    page.get_by_label("Speaker", exact=True).select_option("2_second")
    page.get_by_label("Model to compare with").select_option("<i>second")
    wav_path, textgrid_path = speech_stem.with_suffix(".wav"), speech_stem.with_suffix(".TextGrid")
    drop_files(page, textgrid_path, wav_path)
    page.get_by_label("Pause").click()
    expect(page.locator("figcaption")).to_have_text(
        ["first · 2_second", f"<i>second · {HTML_INJECTION}"]
    )
    words = get_synthetic_take(0, 1).words
    expect(page.locator("#notes")).to_contain_text(f"first used {len(words)} words")
    seek_player(page, round(words[1].start + 0.1, 1))
    expect(page.locator("#caption .active")).to_have_text(words[1].text)
    assert not page.locator("img, i").count()
    assert all(
        compute_shirt_mask(take_screenshot(canvas)).sum() > 300
        for canvas in page.locator("canvas").all()
    )

    assert page.locator("#format option").count() == len(output.FORMATS)
    download = download_motion(page, "npz", "Save left")
    download.save_as(path := tmp_path / download.suggested_filename)
    expected = server.models["first"].generate(
        wav_path, textgrid_path, speaker="2_second", fps=read_motion(path).fps
    )
    assert path.name == "talk-first.npz"
    assert np.allclose(read_motion(path).positions(), expected.positions(), atol=1e-3)
    (rig_path := tmp_path / "rig.glb").write_bytes(pack_glb(make_character("mixamo")))
    drop_files(page, rig_path)
    assert b"mixamorig:LeftArm" in download_motion(page, "glb", "Save right").path().read_bytes()


def test_live_microphone_animates_figure_after_reconnection(page, server):
    server.disconnects.append((3, 1011))
    page.goto(server.address)
    submit_api_key(page)
    page.get_by_role("button", name="Speak live").click()
    wait_until(
        lambda: (
            page.wait_for_timeout(50)
            or len(server.received_messages) == 2
            and server.received_messages[1][1:]
        ),
        60,
    )
    start = json.loads(server.received_messages[1][1])
    assert start["frame"] > 0 and len(start["pose"]) == 3 + 4 * 55
    first_image = take_screenshot(page.locator("canvas"))
    wait_until(
        lambda: (
            (
                compute_shirt_mask(take_screenshot(page.locator("canvas")))
                != compute_shirt_mask(first_image)
            ).sum()
            > 20
        ),
        60,
    )

    page.get_by_role("button", name="Stop").click()
    page.get_by_label("Pause").click()
    expect(page.get_by_text("microphone.wav")).to_be_visible()
    html = download_motion(page, "html").path().read_text()
    encoded_audio = json.loads(html.split('type="application/json">')[1].split("</script>")[0])[
        "audio"
    ]
    assert np.abs(decode_audio(base64.b64decode(encoded_audio)).samples).max() > 0.02


def test_vrm_example_page_animates_avatar(page, server, tmp_path):
    require_js_tools()
    document, binary = unpack_glb(
        output.encode_output(to_humanoid(get_synthetic_take().motion[:1]), "glb")
    )
    extensions = make_character("vrm", vrm=1)["extensions"]
    humanoid = extensions["VRMC_vrm"]["humanoid"]
    nodes_by_name = {node["name"]: {"node": index} for index, node in enumerate(document["nodes"])}
    humanoid["humanBones"] = {bone: nodes_by_name[bone] for bone in humanoid["humanBones"]}
    document |= {"extensions": extensions, "extensionsUsed": list(extensions), "animations": []}
    (avatar_path := tmp_path / "avatar.vrm").write_bytes(pack_glb(document, binary))

    page.goto(f"{server.address}/example/vrm.html")
    page.get_by_label("Avatar").set_input_files(avatar_path)
    for label, value in {"Server": server.address, "Model": "first", "API key": API_KEY}.items():
        page.get_by_label(label).fill(value)
    page.get_by_text("Speak").click()
    expect(page.locator("output")).to_have_text("Listening")
    rows, columns = np.nonzero(compute_shirt_mask(take_screenshot(page.locator("canvas"))))
    # The avatar's rest pose is a T-pose, so a narrow silhouette shows that a pose was applied.
    assert np.ptp(columns) < 1.7 * np.ptp(rows)
