// A small character-level transformer.
#pragma once

#include <torch/torch.h>

namespace demo {

inline constexpr std::int64_t kContext = 32;

struct Block : torch::nn::Module {
  explicit Block(std::int64_t width)
      : norm1(register_module("norm1", torch::nn::LayerNorm(std::vector{width}))),
        norm2(register_module("norm2", torch::nn::LayerNorm(std::vector{width}))),
        attn(register_module("attn", torch::nn::Linear(width, 3 * width))),
        up(register_module("up", torch::nn::Linear(width, 2 * width))),
        down(register_module("down", torch::nn::Linear(2 * width, width))) {}

  at::Tensor forward(at::Tensor x) {
    const std::vector<at::Tensor> qkv = attn(norm1(x)).chunk(3, -1);
    x = x +
        torch::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0.0, /*is_causal=*/true);
    return x + torch::dropout(down(torch::gelu(up(norm2(x)))), 0.1, is_training());
  }

  torch::nn::LayerNorm norm1, norm2;
  torch::nn::Linear attn, up, down;
};

struct Transformer : torch::nn::Module {
  explicit Transformer(std::int64_t width)
      : tokens(register_module("tokens", torch::nn::Embedding(256, width))),
        positions(register_parameter("positions", torch::randn({kContext, width}) * 0.02)),
        blocks(register_module("blocks", torch::nn::Sequential(Block(width), Block(width)))),
        head(register_module("head", torch::nn::Linear(width, 256))) {}

  at::Tensor forward(const at::Tensor& text) {
    return head(blocks->forward(tokens(text) + positions));
  }

  torch::nn::Embedding tokens;
  at::Tensor positions;
  torch::nn::Sequential blocks;
  torch::nn::Linear head;
};

}  // namespace demo
