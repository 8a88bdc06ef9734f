"""Upstream's side of each case in `probing`: its own classes, given our weights. It runs in upstream's environment."""

import json
import re
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from upstream.probing import CASES, HEADS, INNER, KERNEL, WIDTH, Layer, Values, lengths_of, measure, values_of

Renaming = dict[str, str]  # substitutions, in order, that turn upstream's name of a weight into ours

_FAIRSEQ_ENCODER = {
    "encoder_embed_dim": WIDTH,
    "encoder_ffn_embed_dim": INNER,
    "encoder_attention_heads": HEADS,
    "conv_pos": 4,
    "conv_pos_groups": 2,
    "activation_fn": "gelu",
    "layer_type": "transformer",
    "checkpoint_activations": False,
    "required_seq_len_multiple": 1,
    **dict.fromkeys(("dropout", "attention_dropout", "activation_dropout", "encoder_layerdrop"), 0.0),
}
_FAIRSEQ_NAMES = {
    r"pos_conv\.0": "positions.convolution",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
    "self_attn_layer_norm": "norms.0",
    r"self_attn\.": "attention.",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "output",
    "fc1": "feed_forward.0",
    "fc2": "feed_forward.3",
    "final_layer_norm": "norms.1",
    "layer_norm": "norm",
}


def _padding(x: Tensor) -> Tensor:
    return torch.arange(x.shape[1]) >= lengths_of(x)[:, None]


class _Part(nn.ModuleDict):
    def forward(self, run: Callable[..., list[Tensor]], inputs: Values) -> Tensor:
        # fairseq writes into its input.
        outputs = run(self, **{name: value.clone() for name, value in inputs.items()})
        return torch.cat([each.float().flatten() for each in outputs])


def _layer(
    modules: dict[str, nn.Module],
    renaming: Renaming,
    run: Callable[..., list[Tensor]],
    joined: Callable[[Values], Values] = lambda values: {},
) -> Layer:
    """`joined` gives the weights that the two sides cut up differently."""
    part = _Part(modules)

    def layer(values: Values) -> Tensor:
        weights, known = {}, values | joined(values)
        for theirs, weight in part.named_parameters():
            ours = theirs
            for old, new in renaming.items():
                ours = re.sub(old, new, ours)
            if ours in known:  # upstream builds some weights that it never uses
                weights[theirs] = known[ours].reshape(weight.shape)
        inputs = {name: value for name, value in values.items() if "." not in name}
        return torch.func.functional_call(part.to(values["x"].dtype), weights, (run, inputs))

    return layer


def _halves(values: Values, ending: str) -> Values:
    return {f"{name}.{half}": values[name][half] for name in values if name.endswith(ending) for half in (0, 1)}


def _avec() -> Layer:
    import nnet

    attention = {"num_heads": HEADS, "attn_drop_rate": 0.0, "num_pos_embeddings": 100}
    stack = nnet.ConformerInterCTC(
        [WIDTH, 24],
        [2, 1],
        interctc_blocks=[2],
        vocab_size=7,
        att_params=[
            {"class": "RelPosPatch1dMultiHeadAttention", "params": attention | {"patch_size": 3}},
            {"class": "RelPos1dMultiHeadAttention", "params": attention},
        ],
        conv_params={"class": "Conv1d", "params": {"padding": "same", "kernel_size": KERNEL}},
        drop_rate=0.0,
        mask=nnet.Mask(),
        conv_stride=2,
    )
    renaming = {
        "^stack": "streams.sound.1",
        "conformer_blocks": "blocks",
        r"interctc_modules\.0\.proj_1": "intermediate.2.predict",
        r"interctc_modules\.0\.proj_2": "intermediate.2.feed_back",
        r"(\d)\.norm\.": r"\1.norms.4.",
        r"ff_module1\.layers\.0": "norms.0",
        r"self_att_module\.norm": "norms.1",
        r"conv_module\.layers\.0": "norms.2",
        r"ff_module2\.layers\.0": "norms.3",
        "ff_module1": "first_feed_forward",
        "ff_module2": "second_feed_forward",
        r"forward\.layers\.1": "forward.0",
        r"forward\.layers\.4": "forward.3",
        r"([01])\.self_att_module": r"\1.attention",
        r"self_att_module\.": "",
        "pos_layer": "positions.project",
        "_layer": "",
        r"conv_module\.layers\.1": "convolution.expand",
        r"conv_module\.layers\.3": "convolution.depthwise",
        r"conv_module\.layers\.4": "convolution.norm",
        r"conv_module\.layers\.6": "convolution.project",
        "conv_res": "shortcut",
    }

    def run(part: Any, x: Tensor) -> list[Tensor]:
        frames, _, heads = part.stack(x, lengths_of(x))
        return [frames, *(logits for logits, _ in heads.values())]

    return _layer({"stack": stack}, renaming, run)


def _conformer() -> Layer:
    from fairseq.models.wav2vec.wav2vec2 import ConformerEncoder

    own = {"layer_type": "conformer", "attn_type": "espnet", "pos_enc_type": "rel_pos", "max_positions": 100}
    own |= {"depthwise_conv_kernel_size": KERNEL, "encoder_layers": 2, "layer_norm_first": False, "fp16": False}
    renaming = {
        r"^encoder\.layer_norm": "norm",
        r"^encoder\.layers": "blocks",
        r"ffn1\.layer_norm": "norms.0",
        "self_attn_layer_norm": "norms.1",
        r"conv_module\.layer_norm": "norms.2",
        r"ffn2\.layer_norm": "norms.3",
        "final_layer_norm": "norms.4",
        "ffn1": "first_feed_forward",
        "ffn2": "second_feed_forward",
        "w_1": "0",
        "w_2": "3",
        "self_attn": "attention",
        "linear_q": "query",
        "linear_k": "key",
        "linear_v": "value",
        "linear_out": "output",
        "linear_pos": "positions.project",
        "pos_bias_u": "positions.biases.0",
        "pos_bias_v": "positions.biases.1",
        "conv_module": "convolution",
        "pointwise_conv1": "expand",
        "depthwise_conv": "depthwise",
        "batch_norm": "norm",
        "pointwise_conv2": "project",
    }
    return _layer(
        {"encoder": ConformerEncoder(Namespace(**_FAIRSEQ_ENCODER | own))},
        renaming,
        lambda part, x: [part.encoder(x, _padding(x))[0]],
        lambda values: _halves(values, "biases"),
    )


def _speech2c_encoder() -> Layer:
    from speech2c.models.modules.transformer_encoder import TransformerEncoder

    own = {"encoder_layers": 2, "layer_norm_first": False, "use_rel_pos_enc": True}
    return _layer(
        {"encoder": TransformerEncoder(Namespace(**_FAIRSEQ_ENCODER | own))},
        _FAIRSEQ_NAMES | {r"pos_emb\.pe_k": "layers.0.attention.positions.table"},
        lambda part, x: [part.encoder(x, _padding(x))[0]],
    )


def _speech2c_decoder() -> Layer:
    from fairseq.models.transformer import TransformerConfig
    from speech2c.models.modules.relative_pos_enc import RelativePositionalEncoding
    from speech2c.models.modules.transformer_decoder_layer import TransformerDecoderLayerBase

    sizes = {"decoder_embed_dim": WIDTH, "decoder_ffn_embed_dim": INNER, "decoder_attention_heads": HEADS}
    config = TransformerConfig.from_namespace(Namespace(**_FAIRSEQ_ENCODER | sizes))
    modules = {"layer": TransformerDecoderLayerBase(config), "offsets": RelativePositionalEncoding(WIDTH // HEADS, 2)}
    renaming = {
        r"^offsets\.pe_k": "layer.attention.positions.table",
        r"^layer\.": "decoder.layers.0.",
        "encoder_attn_layer_norm": "norms.1",
        "encoder_attn": "cross_attention",
        r"final_layer_norm\.": "norms.2.",
    }

    def run(part: Any, x: Tensor, memory: Tensor) -> list[Tensor]:
        places = torch.arange(x.shape[1])
        future = x.new_full((len(places), len(places)), -torch.inf).triu(1)
        offsets = part.offsets(places[:, None] - places)[0]
        output = part.layer(
            x.transpose(0, 1), memory.transpose(0, 1), _padding(memory), self_attn_mask=future, pos_bias=offsets
        )
        return [output[0].transpose(0, 1)]

    return _layer(modules, renaming | _FAIRSEQ_NAMES, run)


def _voicebox() -> Layer:
    from voicebox_pytorch.voicebox_pytorch import LearnedSinusoidalPosEmb, Transformer

    transformer = Transformer(
        WIDTH,
        depth=2,
        dim_head=WIDTH // HEADS,
        heads=HEADS,
        num_register_tokens=4,
        adaptive_rmsnorm=True,
        adaptive_rmsnorm_cond_dim_in=8,
        use_unet_skip_connection=True,
        attn_qk_norm=True,
    )
    time = nn.Sequential(LearnedSinusoidalPosEmb(WIDTH), nn.Linear(WIDTH, 8), nn.SiLU())
    renaming = {
        r"^time\.0\.weights": "transformer.frequencies",
        r"^time\.1": "transformer.embed_time.0",
        "register_tokens": "registers",
        r"final_norm\.gamma": "final_gain",
        r"(layers\.\d)\.0": r"\1.join_skip",
        r"(layers\.\d)\.2": r"\1.attention_norm",
        r"(layers\.\d)\.3": r"\1.attention",
        r"(layers\.\d)\.4": r"\1.feed_forward_norm",
        r"(layers\.\d)\.5\.0": r"\1.expand",
        r"(layers\.\d)\.5\.3": r"\1.project",
        "to_gamma": "gain",
        "to_beta": "shift",
        "to_out": "output",
        r"q_norm\.gamma": "positions.gains.0",
        r"k_norm\.gamma": "positions.gains.1",
    }

    def joined(values: Values) -> Values:
        attentions = [name.removesuffix("query.weight") for name in values if name.endswith("query.weight")]
        return _halves(values, "gains") | {
            f"{name}to_qkv.weight": torch.cat([values[f"{name}{part}.weight"] for part in ("query", "key", "value")])
            for name in attentions
        }

    def run(part: Any, x: Tensor, times: Tensor) -> list[Tensor]:
        return [part.transformer(x, ~_padding(x), part.time(times))]

    return _layer({"transformer": transformer, "time": time}, renaming, run, joined)


def _mirgan_encoders() -> Layer:
    from fairseq.models.wav2vec.wav2vec2 import MIRGenerator, TransformerEncoder, VATransformerEncoder

    settings = Namespace(**_FAIRSEQ_ENCODER, encoder_layers=1, va_encoder_layers=1, layer_norm_first=True)
    modules = {
        "two_stream": VATransformerEncoder(settings),
        "generator": MIRGenerator(1, WIDTH),
        "encoder": TransformerEncoder(settings),
    }
    renaming = {
        "audio": "sound",
        r"(two_stream|generator)\.layers": r"\1",
        r"two_stream\.pos_conv_(\w+)\.0": r"\1_positions.convolution",
        r"two_stream\.layer_norm_(\w+)": r"\1_norm",
        r"cross_attn_layer_norm_([a-z]+)_\w+": r"\1.norms.1",
        r"cross_attn_([a-z]+)_\w+": r"\1.cross_attention",
        r"final_layer_norm_(\w+)": r"\1.norms.2",
        r"(self_attn_layer_norm|self_attn|fc\d)_(sound|video)": r"\2.\1",
        r"pos_conv_(\w+)": r"\1.project",
        r"conv_(sound|video)": r"\1.read",
        r"mask_(\w+)": r"\1.gate",
    }

    def run(part: Any, x: Tensor, sound: Tensor, video: Tensor) -> list[Tensor]:
        sound, video, _ = part.two_stream(sound, video)
        x = part.generator(sound, video, x)
        return [sound, video, x, part.encoder(x + sound + video, _padding(x))[0]]

    return _layer(modules, renaming | _FAIRSEQ_NAMES, run)


def _mirgan_losses() -> Layer:
    from avhubert.hubert import ModalDiscriminator
    from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion

    criterion = LabelSmoothedCrossEntropyCriterion(SimpleNamespace(), sentence_avg=True, label_smoothing=0.1)
    criterion.compute_loss = lambda *_, **__: (torch.zeros(()), torch.zeros(()))  # leaves the two that MIR-GAN adds

    def run(part: Any, x: Tensor, sound: Tensor, video: Tensor) -> list[Tensor]:
        def model() -> Any:
            return None, (sound, video, x)

        model.encoder = SimpleNamespace(w2v_model=SimpleNamespace(modal_discriminator=part.discriminator))
        return list(criterion(model, {"net_input": {}, "target": x, "ntokens": 1})[:2])

    renaming = {"proj1": "layers.0", "proj2": "layers.1", "output_layer": "layers.2"}
    return _layer({"discriminator": ModalDiscriminator(WIDTH)}, renaming, run)


_LAYERS = {
    "avec": _avec,
    "avec-padded-patch": _avec,
    "conformer": _conformer,
    "speech2c-encoder": _speech2c_encoder,
    "speech2c-decoder": _speech2c_decoder,
    "voicebox": _voicebox,
    "mirgan-encoders": _mirgan_encoders,
    "mirgan-losses": _mirgan_losses,
}

if __name__ == "__main__":
    name, out = sys.argv[1], Path(sys.argv[2])
    torch.save(measure(CASES[name], _LAYERS[name](), values_of(CASES[name], json.load(sys.stdin))), out)
