"""No check refuses an ordinary model: tiny ones from transformers and timm resume exactly."""

import subprocess
import sys
import warnings

import optstate
import pytest
import torch
import transformers

# timm imports torchvision, whose wheel cannot load its operators into another build of PyTorch.
for operator in ("nms", "qnms"):
    torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")
import timm  # noqa: E402

TEXT = {
    **{"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 64},
    **{"intermediate_size": 32, "num_key_value_heads": 2, "max_position_embeddings": 64},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
ENCODER_AND_DECODER = {
    **{"d_model": 32, "vocab_size": 64, "encoder_layers": 1, "decoder_layers": 1},
    **{"encoder_attention_heads": 4, "decoder_attention_heads": 4, "pad_token_id": 0},
    **{"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "decoder_start_token_id": 0},
}
CAUSAL = {
    "gpt2": TEXT,
    "gpt_neox": TEXT,
    "gptj": TEXT | {"rotary_dim": 4},
    "gpt_neo": TEXT | {"attention_types": [[["global", "local"], 1]], "num_layers": 2},
    "llama": TEXT,
    "mistral": TEXT | {"sliding_window": 4},
    "mixtral": TEXT | {"num_local_experts": 4},
    "qwen2": TEXT,
    "qwen3": TEXT | {"head_dim": 8},
    "gemma2": TEXT | {"head_dim": 8},
    "phi": TEXT,
    "opt": TEXT | {"ffn_dim": 32, "word_embed_proj_dim": 32},
    "bloom": TEXT,
    "xglm": TEXT | {"ffn_dim": 32},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "vocab_size": 64, "state_size": 4},
}
MASKED = {name: TEXT for name in ("bert", "roberta", "deberta-v2", "roformer", "modernbert")}
TRANSLATING = {
    "bart": ENCODER_AND_DECODER,
    "m2m_100": ENCODER_AND_DECODER,
    "t5": {"d_model": 32, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 4, "vocab_size": 64}
    | {"decoder_start_token_id": 0},
}
SMALL = {"img_size": 32, "embed_dim": 16}
VISION = {
    "test_resnet": {},
    "test_efficientnet": {"drop_path_rate": 0.2},
    "test_convnext": {},
    "test_nfnet": {},
    "test_vit": {"img_size": 32},
    "swin_tiny_patch4_window7_224": SMALL | {"depths": (2,), "num_heads": (2,), "window_size": 4},
    "swinv2_tiny_window8_256": SMALL | {"depths": (2,), "num_heads": (2,), "window_size": 4},
    "eva02_tiny_patch14_224": SMALL | {"img_size": 28, "depth": 1, "num_heads": 2},
    "beit_base_patch16_224": SMALL | {"depth": 1, "num_heads": 2},
}
HEADS = [(CAUSAL, "CausalLM"), (MASKED, "MaskedLM"), (TRANSLATING, "Seq2SeqLM")]
NAMES = [*CAUSAL, *MASKED, *TRANSLATING, *VISION]


class Run:
    def __init__(self, name):
        self.name = name
        if name in VISION:
            self.model = timm.create_model(name, num_classes=4, **VISION[name])
        else:
            sizes, head = next((table[name], head) for table, head in HEADS if name in table)
            config = transformers.AutoConfig.for_model(name, **sizes)
            self.model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
        self.optimizer = torch.optim.AdamW(self.model.train().parameters())
        self.checkpoint = optstate.Checkpoint(model=self.model, optimizer=self.optimizer)

    def train(self, steps):
        """Texts vary in length, so that masks and caches do too."""
        for _ in range(steps):
            self.optimizer.zero_grad()
            if self.name in VISION:
                size = VISION[self.name].get("img_size", 32)
                self.model(torch.randn(2, 3, size, size)).square().mean().backward()
            else:
                tokens = torch.randint(3, 64, (2, int(torch.randint(5, 20, ()))))
                self.model(input_ids=tokens, labels=tokens).loss.backward()
            self.optimizer.step()
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Another process has trained each model, saved, gone on, and gone back."""
    made = tmp_path_factory.mktemp("architectures")
    subprocess.run([sys.executable, __file__], cwd=made, check=True)
    return made


@pytest.mark.filterwarnings("error:optstate")
@pytest.mark.parametrize("name", NAMES)
def test_a_model_resumes_in_a_fresh_process_and_over_its_live_run(name, folder):
    unbroken, gone_back = torch.load(folder / f"{name}.pt")
    run = Run(name)
    with optstate.CheckpointDirectory("empty") as directory:
        assert not directory.resume(run.checkpoint)
    run.checkpoint.load(folder / name)
    for resumed in (gone_back, run.train(2)):
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


if __name__ == "__main__":
    warnings.filterwarnings("error", "optstate")
    for name in NAMES:
        run = Run(name)
        run.train(2)
        run.checkpoint.save(name)
        unbroken = run.train(2)
        run.checkpoint.load(name)
        torch.save([unbroken, run.train(2)], f"{name}.pt")
