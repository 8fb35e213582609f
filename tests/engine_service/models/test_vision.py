"""The families with images: the tokens of generate(), and the same bits whatever happens around a request."""

import json
import re
import shutil

import pytest
import torch

from tandem.errors import StartupError
from tests.support.engines import start_engine
from tests.support.family_checks import answers
from tests.support.schemes import fp8
from tests.support.shapes.vision import SHAPES, save
from tests.support.vision import Prompts, check_logprobs, families, noise, oracle_of, rewritten

MODES = [
    {},
    {"do_sample": True, "seed": 5},
    {"num_beams": 3},
    {"guidance_scale": 2.0, "negative_prompt_ids": [40, 41]},
    {"use_assistant": True, "assistant_confidence_threshold": 0.0},
    {"prompt_lookup_num_tokens": 3},
]


def scenes(name):
    """Prompts as parts: one image; and two items, of which one is a video if the family takes those."""
    second = noise(5, 22, 30, seed=2) if name.startswith("qwen") else noise(41, 20, seed=2)
    return [["the quick ", noise(33, 50), " brown fox"], [noise(12, 25, seed=1), " and ", second, "jumps"]]


def poor_draft(folder, target):
    """It reads the same pictures, and is right only some of the time."""
    torch.manual_seed(1)

    def blur(named):
        return {name: each * (1 + 0.3 * torch.randn_like(each)) if each.ndim else each for name, each in named.items()}

    return str(rewritten(folder, target, tensors=blur))


def check_modes(engine, oracle, ours, theirs):
    cases = [{"max_new_tokens": 8, **mode} for mode in MODES]
    for options, result in zip(cases, engine.all([(ours, options) for options in cases]), strict=True):
        oracle.check(result, theirs, **options)

    pieces = oracle.tokenizer.batch_decode([[token] for token in range(len(oracle.tokenizer))])
    words = [token for token, piece in enumerate(pieces) if re.fullmatch("[a-z ]+", piece)]
    options = {"max_new_tokens": 8, "eos_token_id": [7]}
    constrained = engine.generate(ours, regex="[a-z ]*", **options)
    oracle.check(constrained, theirs, prefix_allowed_tokens_fn=lambda *_: [*words, 7], **options)


@pytest.mark.parametrize(
    "name",
    [
        *families("mistral3", "qwen2.5-vl", "qwen3.5-vision", "gemma3-vision", "gemma4-vision"),
        pytest.param("ministral3-vision", marks=pytest.mark.slow),
    ],
)
def test_every_mode_gives_the_tokens_of_generate(tiny, tmp_path, name):
    folder = tiny(name)
    prompts, oracle = Prompts(folder), oracle_of(folder)
    pairs = [(prompts.ours(parts), prompts.theirs(parts)) for parts in [*scenes(name), ["the lazy dog"]]]
    settings = {"assistant_model": poor_draft(folder, tmp_path), "eager": name == "ministral3-vision"}
    with start_engine(folder, step_tokens=23, **settings) as engine:
        check_modes(engine, oracle, *pairs[1])
        for ours, theirs in pairs:
            check_logprobs(engine, oracle, ours, theirs)
        assert engine.info().hidden_size == 72
        engine.assert_no_leak()


@pytest.mark.parametrize("name", families("qwen3.5-vision"))
def test_the_same_bits_when_chunked_preempted_offloaded_and_found_in_the_cache(tiny, tmp_path, name):
    folder = tiny(name)
    prompts, settings = Prompts(folder), {"assistant_model": poor_draft(folder, tmp_path)}
    # The last differs from the first in its pixels alone.
    inputs = [prompts.ours(parts) for parts in [*scenes(name), ["the quick ", noise(33, 50, seed=9), " brown fox"]]]
    modes = [{}, {"num_beams": 2}, {"use_assistant": True, "assistant_confidence_threshold": 0.0}]
    long = {"max_new_tokens": 70, "eos_token_id": [], "logprobs": 2}
    cases = [(each, long | mode) for each in inputs for mode in modes]
    with start_engine(folder, no_prefix_cache=True, threads=1, eager=True, **settings) as engine:
        assert engine.info().deterministic
        results = [engine.generate(prompt, **options) for prompt, options in cases]
    alone = answers(results)
    assert alone[0] != alone[6]
    assert alone[2::3] == alone[0::3]
    assert any(each.usage.accepted_tokens < each.usage.drafted_tokens for each in results)
    with start_engine(folder, cache="offloaded", cache_tokens=400, step_tokens=13, threads=2, **settings) as engine:
        assert answers(engine.all(cases * 2)) == alone * 2
        assert engine.info().load.preemptions > 0
        assert engine.info().load.restored_blocks > 0
        engine.generate(inputs[1], max_new_tokens=1)
        again = engine.generate(inputs[1], **cases[3][1])
        assert again.usage.cached_tokens >= 32
        assert answers([again]) == alone[3:4]
        engine.assert_no_leak()


@pytest.mark.slow
@pytest.mark.parametrize("name", families())
def test_two_images_share_only_the_text_before_them(tiny, name):
    prompts, image = Prompts(tiny(name)), noise(36, 48)
    other = image.copy()
    other[-4:, -4:] ^= 128
    text = prompts.library.tokenizer.decode(list(range(40, 72)))
    first, second = (prompts.ours([text, each, " the fox" * 12]) for each in (image, other))
    before = first.decoder_only.multi_modal_data[0].placeholders[0].offset
    assert first.decoder_only.prompt_token_ids == second.decoder_only.prompt_token_ids
    with start_engine(tiny(name), eager=True) as engine:
        cached = [engine.generate(each, max_new_tokens=1).usage.cached_tokens for each in (first, second, first)]
    assert cached[1] <= before < cached[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parts", "options"),
    [
        ("qwen2.5-vl", [noise(150, 170)], {"max_pixels": 26_000}),
        ("qwen3-vl", [noise(150, 170)], {"max_pixels": 26_000}),
        ("mistral3", [noise(90, 100)], {"size": {"longest_edge": 100}}),
        ("gemma4-vision", [noise(150, 170)], {"max_soft_tokens": 280}),
    ],
)
def test_a_large_picture_gives_the_same_bits_on_any_count_of_threads(tiny, name, parts, options):
    inputs, found = Prompts(tiny(name)).ours(parts, **options), []
    for threads in (1, 3):
        with start_engine(tiny(name), threads=threads, eager=True) as engine:
            found += answers([engine.generate(inputs, max_new_tokens=2, logprobs=5)])
    assert found[0] == found[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", families())
def test_two_ranks_give_the_tokens_of_generate(tiny, tmp_path, name):
    folder, parts = tiny(name), scenes(name)[1]
    prompts, oracle = Prompts(folder), oracle_of(folder)
    ours, theirs = prompts.ours(parts), prompts.theirs(parts)
    with start_engine(
        folder, tensor_parallel=2, step_tokens=23, assistant_model=poor_draft(folder, tmp_path)
    ) as engine:
        check_modes(engine, oracle, ours, theirs)
        check_logprobs(engine, oracle, ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl"])
def test_positions_go_on_from_a_prompt_that_ends_in_a_picture_or_a_slow_video(tiny, name):
    folder = tiny(name)
    prompts, oracle = Prompts(folder), oracle_of(folder)
    ends_in_image = prompts.theirs(["the ", noise(16, 40)])
    ends_in_image |= {key: ends_in_image[key][:, :-1] for key in ("input_ids", "attention_mask", "mm_token_type_ids")}
    ours = prompts.ours(["the ", noise(16, 40)])
    del ours.decoder_only.prompt_token_ids[-1]
    video = ["the ", noise(6, 16, 24), " fox"]
    with start_engine(folder, eager=True) as engine:
        check_logprobs(engine, oracle, ours, ends_in_image)
        check_logprobs(engine, oracle, prompts.ours(video, fps=0.07), prompts.theirs(video, fps=0.07))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3-vision"])
def test_a_draft_model_that_reads_only_text_changes_no_token(tiny, tmp_path, name):
    folder, parts = tiny(name), scenes(name)[1]
    draft = shutil.copytree(tiny("llama-draft"), tmp_path / "draft")
    for file in folder.glob("tokenizer*"):
        shutil.copy(file, draft)
    prompts, options = Prompts(folder), {"max_new_tokens": 12, **MODES[4]}
    with start_engine(folder, assistant_model=str(draft)) as engine:
        result = engine.generate(prompts.ours(parts), **options)
    assert result.usage.drafted_tokens > 0
    oracle_of(folder).check(result, prompts.theirs(parts), **options)


@pytest.mark.slow
def test_a_draft_model_stops_where_the_tokens_fill_its_context_though_their_positions_do_not(tiny, tmp_path):
    def shorten(values):
        return values | {"text_config": values["text_config"] | {"max_position_embeddings": 48}}

    folder, parts = tiny("qwen3-vl"), ["the ", noise(80, 80), " fox"]
    prompts, options = Prompts(folder), {"max_new_tokens": 12, **MODES[4]}
    ours = prompts.ours(parts, max_pixels=6400)
    assert len(ours.decoder_only.prompt_token_ids) > 100
    with start_engine(folder, assistant_model=str(rewritten(folder, tmp_path, config=shorten))) as engine:
        result = engine.generate(ours, **options)
        assert result.token_ids == engine.generate(ours, max_new_tokens=12).token_ids
    assert result.usage.drafted_tokens == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "name", "value"),
    [("image", "image_mean", [0.5, 0.5]), ("image", "rescale_factor", "1/255"), ("video", "image_std", [1, 0, 1])],
)
def test_settings_that_could_scale_no_picture_are_refused_at_start(tiny, tmp_path, part, name, value):
    shutil.copytree(tiny("qwen3-vl"), tmp_path, dirs_exist_ok=True)
    file = tmp_path / {"image": "preprocessor_config.json", "video": "video_preprocessor_config.json"}[part]
    file.write_text(json.dumps(json.loads(file.read_text()) | {name: value}))
    with pytest.raises(StartupError, match=f"its {part}_processor cannot scale .*{name}"), start_engine(tmp_path):
        pass


# The patches, windows and tables of positions are those of the published checkpoints, and the widths stay small.
PUBLISHED = {
    "qwen2.5-vl": (
        {"patch_size": 14, "window_size": 112, "tokens_per_second": 2},
        {"preprocessor_config.json": {"patch_size": 14, "min_pixels": 3136, "max_pixels": 12845056}},
    ),
    "qwen3.5-vision": (
        {"patch_size": 16, "num_position_embeddings": 2304},
        {
            "preprocessor_config.json": {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}},
            "video_preprocessor_config.json": {"size": {"shortest_edge": 4096, "longest_edge": 25165824}},
        },
    ),
    "mistral3": (
        {"patch_size": 14, "image_size": 1540},
        {
            "preprocessor_config.json": {"patch_size": 14, "size": {"longest_edge": 1540}},
            "processor_config.json": {"patch_size": 14, "spatial_merge_size": 2},
        },
    ),
    "gemma3-vision": (
        {"patch_size": 14, "image_size": 896},
        {
            "preprocessor_config.json": {"size": {"height": 896, "width": 896}, "resample": 2},
            "processor_config.json": {"image_seq_length": 256},
        },
    ),
    "gemma4-large-vision": (
        {"patch_size": 16, "position_embedding_size": 10240},
        {"processor_config.json": {"image_processor": {"patch_size": 16, "max_soft_tokens": 280}}},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_pictures_of_real_sizes(tmp_path, name):
    (model_type, values, dtype), (tower, files) = SHAPES[name], PUBLISHED[name]
    values = values | {"vision_config": values["vision_config"] | tower}
    save(
        name, (model_type, values | {"mm_tokens_per_image": 256} if model_type == "gemma3" else values, dtype), tmp_path
    )
    for file, settings in files.items():
        (tmp_path / file).write_text(json.dumps(settings))
    prompts = Prompts(tmp_path)
    parts = ["the ", noise(333, 500), *[noise(4, 120, 160)] * name.startswith("qwen"), " fox"]
    with start_engine(tmp_path, step_tokens=100) as engine:
        check_logprobs(engine, oracle_of(tmp_path), prompts.ours(parts), prompts.theirs(parts))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral3", "qwen2.5-vl", "qwen3-vl", "gemma3-vision", "gemma4-vision"])
def test_int8_stays_near_and_gives_the_same_bits_in_any_batch(tiny, name):
    prompts, parts = Prompts(tiny(name)), scenes(name)[1]
    ours, options = prompts.ours(parts), {"max_new_tokens": 1, "logprobs": 5, "use_cache": False}
    with start_engine(tiny(name), precision="int8", step_tokens=23) as engine:
        alone = engine.generate(ours, **options)
        assert answers(engine.all([(ours, options)] * 3)) == answers([alone]) * 3
    with torch.no_grad():
        expected = oracle_of(tiny(name)).model(**prompts.theirs(parts)).logits[0, -1].log_softmax(-1)
    assert alone.logprobs[0].logprob == pytest.approx(float(expected[alone.token_ids[0]]), abs=0.5)


def flat_config(values):
    text = values.pop("text_config")
    rope = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    del values["vision_config"]["model_type"], values["vision_config"]["rope_parameters"]
    return text | values | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}


def inner_siglip(named):
    return {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in named.items()}


def transposed_experts(named):
    return {name: each.mT if ".experts." in name else each for name, each in named.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen2.5-vl", {"config": flat_config}),
        ("gemma3-vision", {"tensors": inner_siglip}),
        ("qwen3-vl-moe", {"tensors": transposed_experts}),
    ],
)
def test_the_layouts_that_older_releases_of_transformers_wrote(tiny, tmp_path, name, changes):
    folder, parts = rewritten(tiny(name), tmp_path, **changes), scenes(name)[1]
    with start_engine(folder, eager=True) as engine:
        check_logprobs(engine, oracle_of(tiny(name)), Prompts(folder).ours(parts), Prompts(tiny(name)).theirs(parts))


@pytest.mark.slow
def test_a_quantized_checkpoint_with_a_tower(tiny, tmp_path):
    recipe, source, parts = fp8(block=None, part="weight_scale"), tiny("qwen3-vl"), scenes("qwen3-vl")[1]

    def is_rounded(name):
        return name.endswith(("_proj.weight", "attn.qkv.weight"))

    def quantize(named):
        kept = {name: each for name, each in named.items() if not is_rounded(name)}
        for name in filter(is_rounded, named):
            stored, _ = recipe.quantize(named[name].float())
            kept |= {name.removesuffix("weight") + part: each for part, each in stored.items()}
        return kept

    def widen(named):
        return {name: recipe.quantize(each.float())[1] if is_rounded(name) else each for name, each in named.items()}

    scheme = {"quantization_config": recipe.config}
    folder = rewritten(source, tmp_path / "quantized", config=lambda values: values | scheme, tensors=quantize)
    oracle, prompts = oracle_of(rewritten(source, tmp_path / "widened", tensors=widen)), Prompts(folder)
    with start_engine(folder, precision="exact") as engine:
        check_logprobs(engine, oracle, prompts.ours(parts), prompts.theirs(parts))
