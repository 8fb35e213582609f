"""Reads what a checkpoint's sentence-transformers files say: whether it embeds or reranks, and how."""

import json
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, TypeAdapter, ValidationError

from tandem.checkpoint import ENCODERS, Checkpoint, GgufCheckpoint
from tandem.errors import StartupError
from tandem.hub import download_files

T = TypeVar("T")
# In the order in which the results of several are joined.
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
_OLD_MODE_NAMES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_MODE_FLAGS = {f"pooling_mode_{old}": mode for old, mode in zip(_OLD_MODE_NAMES, get_args(PoolingMode), strict=True)}
_TRANSFORMER_FILES = [f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "camembert", "xlm-roberta")]
# Without modules.json, any other head than these would be dropped in silence.
_BODIES = ("Model", "ForMaskedLM", "ForPreTraining")
_Empty = Annotated[dict[str, Any], Field(max_length=0)]


class _Settings(BaseModel):
    """A setting that is not known here may change the embeddings, so it is refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())


class _Module(_Settings):
    type: str
    # One folder within the checkpoint's, or that itself.
    path: Annotated[str, Field(pattern=r"^(\w[\w.-]*)?$")]
    idx: int = 0
    name: str = ""
    kwargs: list[str] = []

    @property
    def kind(self) -> str:
        """The library has moved its classes between releases."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _TextOutput(_Settings):
    method: Literal["forward"]
    method_output_name: Literal["last_hidden_state", "logits"]


class _Transformer(_Settings):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification"] = "feature-extraction"
    modality_config: dict[Literal["text"], _TextOutput] = {}
    module_output_name: Literal["token_embeddings", "scores"] = "token_embeddings"
    unpad_inputs: bool | None = None
    processing_kwargs: _Empty = {}
    model_args: _Empty = {}
    config_args: _Empty = {}
    tokenizer_args: dict[Literal["model_max_length"], PositiveInt] = {}


class _Pooling(_Settings):
    pooling_mode: PoolingMode | Annotated[list[PoolingMode], Field(min_length=1)]
    include_prompt: bool = True
    embedding_dimension: int | None = None
    word_embedding_dimension: int | None = None


class Normalize(_Settings):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class Dense(_Settings):
    folder: str
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: Literal[False] = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] | None = None


class _Whole(BaseModel, protected_namespaces=()):
    """config_sentence_transformers.json, which also holds notes that the library itself does not read."""

    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None


@dataclass(frozen=True)
class SentenceModel:
    """The model's rows are pooled, and the result goes through `layers`."""

    reranks: bool
    modes: tuple[PoolingMode, ...]
    layers: tuple[Dense | Normalize, ...] = ()
    # The checkpoint's own head for classification comes before `layers`.
    classifies: bool = False
    pools_prompt: bool = True
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    # None: the tokenizer's.
    max_length: int | None = None
    lowers_case: bool = False
    truncate_dim: int | None = None
    # Whether a reranker's logit goes through a sigmoid.
    gives_probability: bool = False

    def width(self, hidden_size: int) -> int:
        """Of what leaves the last layer."""
        widths = [layer.out_features for layer in self.layers if isinstance(layer, Dense)]
        return widths[-1] if widths else 1 if self.classifies else len(self.modes) * hidden_size


def read_sentence_model(checkpoint: Checkpoint) -> SentenceModel | None:
    """None for a model that generates."""
    has_modules = not isinstance(checkpoint, GgufCheckpoint) and (checkpoint.folder / "modules.json").is_file()
    model = _from_modules(checkpoint) if has_modules else _from_architecture(checkpoint)
    if model is not None and model.reranks:
        scores = checkpoint.config.num_labels if model.classifies else model.width(checkpoint.text_config.hidden_size)
        if scores != 1:
            raise _refusal(checkpoint, f"it is a classifier with {scores} labels, and a reranker has one")
    return model


def _from_architecture(checkpoint: Checkpoint) -> SentenceModel | None:
    """As the library treats an encoder that was saved by transformers alone."""
    config = checkpoint.config
    architecture = (config.architectures or ["Model"])[0]
    generates = getattr(config, "is_decoder", False) or architecture.endswith(("LMHeadModel", "ForCausalLM"))
    if config.model_type not in ENCODERS or generates:
        return None
    if architecture.endswith("ForSequenceClassification"):
        return SentenceModel(True, ("cls",), classifies=True, gives_probability=_ends_in_sigmoid(checkpoint, None))
    if not architecture.endswith(_BODIES):
        raise _refusal(checkpoint, f"it is a {architecture}, whose head neither embeds nor reranks")
    return SentenceModel(False, ("mean",), prompts={"query": "", "document": ""})


def _from_modules(checkpoint: Checkpoint) -> SentenceModel | None:
    name = next(filter(checkpoint.read_json, _TRANSFORMER_FILES), _TRANSFORMER_FILES[0])
    given = checkpoint.read_json(name)
    if given.get("transformer_task") in ("text-generation", "any-to-any"):
        # Such a reranker is a language model, whose score is the logprob of a word.
        return None
    own = _parse(checkpoint, name, _Transformer, given)
    name = "config_sentence_transformers.json"
    whole = _parse(checkpoint, name, _Whole, checkpoint.read_json(name))
    model = _read_modules(checkpoint, classifies=own.transformer_task == "sequence-classification")
    reranks = model.classifies or whole.model_type == "CrossEncoder"
    prompts = {"query": "", "document": ""} | {key: text or "" for key, text in whole.prompts.items()}
    if whole.default_prompt_name not in (None, *prompts):
        raise _refusal(checkpoint, f"its default_prompt_name {whole.default_prompt_name!r} is not one of its prompts")
    return replace(
        model,
        reranks=reranks,
        prompts=prompts,
        default_prompt=prompts.get(whole.default_prompt_name or "", ""),
        max_length=own.tokenizer_args.get("model_max_length", own.max_seq_length),
        lowers_case=own.do_lower_case,
        truncate_dim=whole.truncate_dim,
        gives_probability=reranks and _ends_in_sigmoid(checkpoint, whole.activation_fn),
    )


def _read_modules(checkpoint: Checkpoint, *, classifies: bool) -> SentenceModel:
    try:
        listed = json.loads((checkpoint.folder / "modules.json").read_bytes())
    except ValueError as error:
        raise _refusal(checkpoint, f"its modules.json is not valid JSON: {error}") from error
    modules = _parse(checkpoint, "modules.json", list[_Module], listed)
    kinds = [module.kind for module in modules]
    if kinds[:1] == ["Transformer"] and modules[0].path:
        raise _refusal(checkpoint, f"its Transformer is in the folder {modules[0].path}, and not beside modules.json")
    if classifies and kinds == ["Transformer"]:
        return SentenceModel(True, ("cls",), classifies=True)
    if classifies or kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize", "Dropout"}:
        served = "a Transformer, a Pooling, and then any Dense and Normalize"
        raise _refusal(checkpoint, f"its modules are {', '.join(kinds) or 'none'}; they must be {served}")
    if checkpoint.revision:
        download_files(checkpoint.name, checkpoint.revision, [f"{each.path}/config.json" for each in modules[1:]])

    layers: list[Dense | Normalize] = []
    for module in modules[2:]:
        name = f"{module.path}/config.json"
        if module.kind == "Dense":
            layers.append(_parse(checkpoint, name, Dense, checkpoint.read_json(name) | {"folder": module.path}))
        elif module.kind == "Normalize":
            layers.append(_parse(checkpoint, name, Normalize, checkpoint.read_json(name)))
    pooling = _read_pooling(checkpoint, f"{modules[1].path}/config.json")
    modes = (pooling.pooling_mode,) if isinstance(pooling.pooling_mode, str) else tuple(pooling.pooling_mode)
    return SentenceModel(False, modes, tuple(layers), pools_prompt=pooling.include_prompt)


def _read_pooling(checkpoint: Checkpoint, name: str) -> _Pooling:
    values = checkpoint.read_json(name)
    if not values:
        raise _refusal(checkpoint, f"it has no {name}, which its modules.json lists")
    flags = _parse(checkpoint, name, dict[str, bool | None], {flag: values.pop(flag, None) for flag in _MODE_FLAGS})
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if flags[flag]]
    return _parse(checkpoint, name, _Pooling, {"pooling_mode": flagged or "mean"} | values)


def _ends_in_sigmoid(checkpoint: Checkpoint, given: str | None) -> bool:
    """Releases of the library have kept a reranker's activation in three places."""
    config = checkpoint.config
    nested = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    name = str(given or nested or getattr(config, "sbert_ce_default_activation_function", None) or "torch.Sigmoid")
    if not (name.startswith("torch.") and name.endswith((".Sigmoid", ".Identity"))):
        raise _refusal(checkpoint, f"the activation of its scores is {name}, and not torch's Sigmoid or Identity")
    return name.endswith("Sigmoid")


def _parse(checkpoint: Checkpoint, filename: str, kind: type[T], values: object) -> T:
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"] if "[" not in str(part)) or "the content"
        problem = "it is not served" if first["type"] == "extra_forbidden" else first["msg"]
        value = "missing" if first["type"] == "missing" else f"{first['input']!r:.80}"
        raise _refusal(checkpoint, f"in its {filename}, {place} is {value}: {problem}") from error


def _refusal(checkpoint: Checkpoint, reason: str) -> StartupError:
    return StartupError(f"{checkpoint.name} cannot be served: {reason}")
