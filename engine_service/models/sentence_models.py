"""A model that embeds or reranks: an encoder or a built-in decoder, and a pooler in place of a head."""

import copy
import dataclasses
import hashlib

from engine_service.kernels.operands import Activation, Linear, SiteKind
from engine_service.models.base import Model
from engine_service.models.families import bert
from engine_service.models.pooling import Pooler
from engine_service.models.registry import FAMILIES, Family
from engine_service.models.stacks import Decoder
from engine_service.weights.formats import open_files
from engine_service.weights.reader import Weights
from engine_service.weights.safetensors_files import SafetensorsFiles
from engine_service.weights.torch_files import TorchFiles
from tandem.checkpoint import ENCODERS, Checkpoint
from tandem.errors import StartupError
from tandem.hub import download_files
from tandem.sentence_files import Dense, SentenceModel

_ACTIVATIONS = {
    "Identity": Activation.NONE,
    "Tanh": Activation.TANH,
    "ReLU": Activation.RELU,
    "GELU": Activation.GELU,
    "SiLU": Activation.SILU,
    "Sigmoid": Activation.SIGMOID,
}


def pooled_family(checkpoint: Checkpoint, settings: SentenceModel) -> Family:
    """Refuses what the configuration alone rules out."""
    model_type = checkpoint.config.model_type
    if model_type in ENCODERS:
        return Family(lambda weights: _load_encoder(weights, settings), splits=False)
    refusal = f"{checkpoint.name} cannot be served: its modules.json makes it an embedder or a reranker, and"
    if model_type not in FAMILIES or getattr(checkpoint.config, "is_encoder_decoder", False):
        raise StartupError(f"{refusal} {model_type} is not {', '.join(ENCODERS)} or a built-in family of decoders")
    if settings.modes != ("lasttoken",):
        pooling = "a head for classification" if settings.classifies else f"the pooling {' and '.join(settings.modes)}"
        raise StartupError(f"{refusal} it has {pooling}; a decoder is served with lasttoken pooling only")
    text = FAMILIES[model_type]
    return Family(lambda weights: _load_decoder(text, weights, settings), text.splits)


def _load_encoder(weights: Weights, settings: SentenceModel) -> Model:
    encoder = bert.load_encoder(weights)
    pooler = _pooler(weights, settings, bert.load_classifier(weights) if settings.classifies else [])
    pooler = dataclasses.replace(pooler, token_types=len(encoder.types), positions_of=encoder.positions_of)
    return Model(encoder, pooler=pooler, takes_token_types=True, takes_positions=False)


def _load_decoder(family: Family, weights: Weights, settings: SentenceModel) -> Model:
    # It may have been saved with no head, which a family then takes from the embeddings.
    checkpoint, config = copy.copy(weights.checkpoint), copy.copy(weights.checkpoint.config)
    config.tie_word_embeddings = True
    vars(checkpoint).update(config=config, text_config=config)
    model = family.load(dataclasses.replace(weights, checkpoint=checkpoint))
    assert isinstance(model.decoder, Decoder)
    pooler = dataclasses.replace(_pooler(weights, settings, []), last_norm=model.decoder.last_hidden_state)
    return dataclasses.replace(model, pooler=pooler, takes_token_types=False)


def _pooler(weights: Weights, settings: SentenceModel, head: list[Linear]) -> Pooler:
    config = weights.checkpoint.config
    layers: list[Linear | None] = [_as_head(layer) for layer in head]
    digest = hashlib.sha256(repr((settings.modes, settings.layers)).encode())
    for each in settings.layers:
        if isinstance(each, Dense):
            own = _weights_in(weights, each.folder)
            # It is no module of the model, so no adapter can change it.
            layers.append(dataclasses.replace(own.linear("linear", activation=_activation(weights, each)), sites=()))
            digest.update(own.source.digest().encode())
        else:
            layers.append(None)
    width = len(settings.modes) * config.hidden_size
    for layer in filter(None, layers):
        if layer.in_features != width:
            raise ValueError(f"a layer for rows of {layer.in_features} values follows one that gives {width}")
        width = layer.out_features
    if width != (stated := settings.width(config.hidden_size)):
        raise ValueError(f"its last layer gives {width} values, not {stated}")
    width, is_encoder = min(width, settings.truncate_dim or width), config.model_type in ENCODERS
    return Pooler(settings.reranks, settings.modes, layers, width, is_encoder, digest=digest.hexdigest()[:8])


def _as_head(layer: Linear) -> Linear:
    """It gets one row for each sequence, so an adapter's terms must be looked up as they are for logits."""
    sites = tuple(dataclasses.replace(site, kind=SiteKind.HEAD) for site in layer.sites)
    return dataclasses.replace(layer, sites=sites)


def _weights_in(weights: Weights, folder: str) -> Weights:
    whole = weights.checkpoint
    if whole.revision:
        files = [f"{folder}/{kind.filename}" for kind in (SafetensorsFiles, TorchFiles)]
        download_files(whole.name, whole.revision, files)
    part = Checkpoint(f"{whole.name}/{folder}", whole.folder / folder, whole.revision)
    return Weights(part, open_files(part), weights.kernels)


def _activation(weights: Weights, dense: Dense) -> Activation:
    path = dense.activation_function
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in _ACTIVATIONS:
        raise weights.refusal(f"the activation of {dense.folder} is {path}, not torch's {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
