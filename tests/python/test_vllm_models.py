"""Whole models run by vLLM's engine, scheduler and model runner, against eager attention."""

import contextlib

import numpy as np
import pytest
import torch

import oracle
import tilewise
from vllm_setup import require_vllm

require_vllm()

import transformers  # noqa: E402
from transformers.models.bloom.modeling_bloom import BloomGelu  # noqa: E402
from transformers.models.llama.modeling_llama import eager_attention_forward  # noqa: E402
from vllm import LLM, SamplingParams  # noqa: E402
from vllm.distributed import cleanup_dist_env_and_memory  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402

from models import FLOAT32_AGREEMENT  # noqa: E402

CHUNK = 24  # not a multiple of the page size
LAYERS = 4
VOCABULARY = 96
# Large weights make attention sharp, so that one wrong key shows in the logits.
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 64}


@pytest.fixture(autouse=True)
def _models_are_inspected_in_this_process(monkeypatch, tmp_path):
    """vLLM would start Python anew for each architecture, which takes longer than its test."""
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda function: function())
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))


@contextlib.contextmanager
def engine(model, **options):
    defaults = {
        "attention_backend": "TILEWISE",
        "worker_cls": "vllm_worker.Worker",
        "dtype": "float32",
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},  # the wheel has none for the CPU
        "skip_tokenizer_init": True,
        "logprobs_mode": "raw_logits",
        "max_model_len": 128,
        "max_num_batched_tokens": CHUNK,
        "max_num_seqs": 4,
        "block_size": 16,
        "kv_cache_memory_bytes": 2**25,
    }
    with contextlib.ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        llm = LLM(str(model), **defaults | options)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def in_worker(llm, method, *arguments):
    [result] = llm.collective_rpc(method, args=arguments)
    return result


def save_tiny(folder, kind, auto_class=transformers.AutoModelForCausalLM, **options):
    config = transformers.AutoConfig.for_model(kind, **TINY | options)
    model = auto_class.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if "sinks" in name:
            torch.nn.init.normal_(parameter)
    model.save_pretrained(folder)
    return model


def random_tokens(count):
    return torch.randint(3, VOCABULARY, (count,)).tolist()


def generate(llm, prompts, new_tokens=6):
    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=20)
    return llm.generate(prompts, sampling, use_tqdm=False)


@torch.no_grad()
def assert_matches_eager(request, eager):
    """`eager` maps token ids to logits. Compares the tokens, and the 20 best logits of each."""
    [completion] = request.outputs
    tokens = list(completion.token_ids)
    fed = torch.tensor([request.prompt_token_ids + tokens[:-1]])
    exact = eager(fed).logits[0, -len(tokens) :]
    assert tokens == exact.argmax(dim=-1).tolist()
    best = torch.tensor([list(step) for step in completion.logprobs])
    logits = torch.tensor([[x.logprob for x in step.values()] for step in completion.logprobs])
    assert oracle.relative_error(logits, exact.gather(1, best)) <= FLOAT32_AGREEMENT


def check_serving(llm, eager, prefix, endings, calls_a_step):
    """Serves one prompt, and then others that share its prefix beside one that does not."""
    first, *others = endings
    requests = generate(llm, [prefix + first])
    requests += generate(llm, [first, *(prefix + ending for ending in others)])
    for request in requests:
        assert_matches_eager(request, eager)

    whole_pages = len(prefix) // 16 * 16
    assert [request.num_cached_tokens for request in requests] == [0, 0, whole_pages, whole_pages]
    steps = in_worker(llm, "take_steps")
    assert {step["calls"] for step in steps} == {calls_a_step}
    assert steps[0]["tokens"] == [CHUNK]
    assert any(1 in step["tokens"] and max(step["tokens"]) > 1 for step in steps)
    return requests


def check_tiny_serving(llm, eager):
    endings = [random_tokens(count) for count in (5, 37, 2)]
    check_serving(llm, eager, random_tokens(68), endings, LAYERS)


@pytest.mark.pretrained
def test_a_pretrained_model_generates_eager_attentions_text_in_spawned_processes(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    eager = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prefix, *endings = tokenizer(
        [
            "Anna keeps three animals on her farm by the river. Her horse is called Thunder, her "
            "dog is called Biscuit, and her goat is called Pepper. Every morning she feeds them.",
            " The name of her horse is",
            " In winter the river freezes, the road to the village is closed for weeks, and she "
            "stays at home to read by the fire. The name of her dog is",
            " The name of her goat is",
        ]
    ).input_ids
    with engine(name, skip_tokenizer_init=False) as llm:
        requests = check_serving(llm, eager, prefix, endings, eager.config.num_hidden_layers)
    assert "Thunder" in requests[0].outputs[0].text


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bloom", {}),
        ("gemma2", {**GROUPED, "sliding_window": 20, "attn_logit_softcapping": 1.0}),
        ("granite_swa", {**GROUPED, "sliding_window": 20}),
    ],
    ids=["alibi", "window_and_softcap", "sinks"],
)
def test_a_models_own_kind_of_attention(kind, options, tmp_path, monkeypatch):
    # vLLM's BLOOM has the exact GELU, and Transformers' an approximation.
    monkeypatch.setattr(BloomGelu, "forward", lambda self, x: torch.nn.functional.gelu(x))
    eager = save_tiny(tmp_path, kind, **options)
    with engine(tmp_path) as llm:
        check_tiny_serving(llm, eager)


@pytest.mark.parametrize("fast_prefill", [False, True])
def test_layers_that_share_a_cache_do_not_write_to_it(fast_prefill, tmp_path):
    eager = save_tiny(
        tmp_path,
        "gemma4_text",
        **GROUPED,
        global_head_dim=32,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=20,
        num_kv_shared_layers=2,
        vocab_size_per_layer_input=VOCABULARY,
        hidden_size_per_layer_input=8,
    )
    with engine(tmp_path, kv_sharing_fast_prefill=fast_prefill) as llm:
        check_tiny_serving(llm, eager)


@pytest.mark.parametrize(
    ("mode", "padding"), [("PIECEWISE", {"slot -1"}), ("FULL", {"slot -1", "length 0"})]
)
def test_steps_padded_for_a_graph(mode, padding, tmp_path):
    eager = save_tiny(tmp_path, "llama", **GROUPED)
    with engine(tmp_path) as llm:
        in_worker(llm, "pad_as_for_graphs", mode)
        check_tiny_serving(llm, eager)
        assert in_worker(llm, "padding") == padding


def test_a_model_traced_by_torch_compile(tmp_path):
    eager = save_tiny(tmp_path, "llama", **GROUPED)
    traced = {"mode": "DYNAMO_TRACE_ONCE", "backend": "eager", "custom_ops": ["none"]}
    with engine(
        tmp_path,
        enforce_eager=False,
        compilation_config=traced,
        kernel_config={"enable_jit_warmup": False},
    ) as llm:
        check_tiny_serving(llm, eager)


def test_speculative_decoding_changes_no_token(tmp_path):
    eager = save_tiny(tmp_path, "llama", **GROUPED)
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    every_token = torch.randperm(VOCABULARY).tolist()  # so that there is always a draft
    with engine(tmp_path, speculative_config=drafts) as llm:
        [request] = generate(llm, [every_token], new_tokens=12)
        assert {"tokens": [4], "calls": LAYERS} in in_worker(llm, "take_steps")
    assert_matches_eager(request, eager)


def test_the_command_line_knows_the_name():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    arguments = EngineArgs.from_cli_args(parser.parse_args(["--attention-backend", "TILEWISE"]))
    assert getattr(arguments.attention_backend, "name", arguments.attention_backend) == "TILEWISE"


def test_an_fp8_cache(tmp_path):
    eager = save_tiny(tmp_path, "llama", **GROUPED)

    def attend_to_rounded(module, q, k, v, *arguments, **keywords):
        k, v = (x.to(torch.float8_e4m3fn).float() for x in (k, v))
        return eager_attention_forward(module, q, k, v, *arguments, **keywords)

    transformers.AttentionInterface.register("rounded", attend_to_rounded)
    transformers.AttentionMaskInterface.register("rounded", transformers.masking_utils.eager_mask)
    eager.config._attn_implementation = "rounded"
    with engine(tmp_path, kv_cache_dtype="fp8_e4m3") as llm:
        [request] = generate(llm, [random_tokens(30)], new_tokens=3)
    assert_matches_eager(request, eager)


def test_another_kind_of_cache_is_refused(tmp_path):
    save_tiny(tmp_path, "llama", **GROUPED)
    with (
        pytest.raises(ValueError, match=r"TILEWISE cannot run.*kv_cache_dtype"),
        engine(tmp_path, kv_cache_dtype="fp8_e5m2"),
    ):
        pass


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("kind", "options"),
    [("bert", {}), ("modernbert", {"local_attention": 16, "cls_token_id": 1, "sep_token_id": 2})],
)
def test_an_encoder(kind, options, tmp_path):
    eager = save_tiny(tmp_path, kind, transformers.AutoModel, intermediate_size=64, **options)
    prompts = [random_tokens(count) for count in (50, 1, 23)]
    pooling = {"task": "token_embed", "use_activation": False}
    with engine(
        tmp_path,
        runner="pooling",
        pooler_config=pooling,
        max_num_batched_tokens=128,
        tokenizer="google-bert/bert-base-uncased",  # a pooling model must have one
        skip_tokenizer_init=False,
    ) as llm:
        requests = llm.encode(prompts, pooling_task="token_embed", use_tqdm=False)
        assert in_worker(llm, "take_steps") == [{"tokens": [50, 1, 23], "calls": LAYERS}]
    for prompt, request in zip(prompts, requests, strict=True):
        exact = eager(torch.tensor([prompt])).last_hidden_state[0]
        assert oracle.relative_error(request.outputs.data, exact) <= FLOAT32_AGREEMENT


@pytest.mark.pretrained
def test_cross_attention():
    name = "openai/whisper-tiny"
    eager = transformers.WhisperForConditionalGeneration.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    processor = transformers.AutoProcessor.from_pretrained(name)
    seconds = np.arange(16_000, dtype=np.float32) / 16_000
    sound = np.sin(3000 * seconds**2)
    features = processor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    prompt = {
        "prompt": "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>",
        "multi_modal_data": {"audio": (sound, 16_000)},
    }
    with engine(name, skip_tokenizer_init=False, max_num_batched_tokens=2048) as llm:
        [request] = generate(llm, [prompt])
        calls = [step["calls"] for step in in_worker(llm, "take_steps")]
    assert_matches_eager(request, lambda tokens: eager(features, decoder_input_ids=tokens))
    assert calls == [2 * eager.config.decoder_layers] * 6


def test_batch_invariance_reaches_the_kernel(tmp_path, monkeypatch):
    """It comes last: vLLM then keeps its own matrix products, which the interpreter runs slowly."""
    eager, asked = save_tiny(tmp_path, "llama", **GROUPED), set()

    def attend(*arguments, run=tilewise.paged_attention, **options):
        asked.add(options["batch_invariant"])
        return run(*arguments, **options)

    monkeypatch.setattr(tilewise, "paged_attention", attend)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with engine(tmp_path) as llm:
        [request] = generate(llm, [random_tokens(30)])
    assert asked == {True}
    assert_matches_eager(request, eager)
