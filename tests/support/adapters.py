"""Random adapters, made and applied by peft."""

import json
import warnings

import peft
import torch

from engine_service.cache.prompt import Prompt
from engine_service.resources import load_resources
from tests.support.engines import engine_settings
from tests.support.oracle import Oracle

EVERY_PROJECTION = {"target_modules": "all-linear", "r": 5, "lora_alpha": 7}


def save_adapter(base, folder, seed=0, kind=None, dtype=torch.float32, saving=None, spread=0.1, **settings):
    """Changes every tensor that peft would train. `base` is a folder or a model; `settings` are those of LoraConfig."""
    model = base if isinstance(base, torch.nn.Module) else Oracle(base, kind).model
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(model, peft.LoraConfig(**EVERY_PROJECTION | settings))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += spread * torch.randn_like(parameter)
                parameter.data = parameter.data.to(dtype)
        model.save_pretrained(folder, **saving or {})
    return folder


def save_all(base, folder, kinds, **shared):
    """`kinds` has the arguments of `save_adapter` by name. Gives the folders by name."""
    return {name: save_adapter(base, folder / name, seed, **shared | kinds[name]) for seed, name in enumerate(kinds)}


def flags(adapters):
    return [f"{name}={folder}" for name, folder in adapters.items()]


def change_settings(folder, **values):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    return folder


def apply_adapter(model, adapter):
    """peft changes the model in place, so its own generate() then runs with the adapter."""
    with warnings.catch_warnings(action="ignore"):
        peft.PeftModel.from_pretrained(model, adapter)
    return model.eval()


class AdaptedOracle(Oracle):
    def __init__(self, base, adapter, kind=None):
        super().__init__(base, kind)
        self._adapter = adapter
        apply_adapter(self.model, adapter)

    def _tandem_logits(self, ids):
        if "_resources" not in vars(self):
            settings = engine_settings(cache_tokens=1024, step_tokens=1024, adapter=flags({"own": self._adapter}))
            self._resources = load_resources(self.name, settings)
        main, prompt = self._resources.main, Prompt(ids, adapter=self._resources.adapters.at_hand("own"))
        with torch.inference_mode():
            return main.run_alone(main.lane, prompt, [len(ids)])[-1]
