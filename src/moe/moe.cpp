// The layer's entry points: check the call, then hand it to the device's back end.
#include "moe/moe.h"

#include "moe/checks.h"
#include "moe/cpu.h"
#include "moe/gpu.h"
#include "runtime/host_tensor.h"
#include "runtime/workspace.h"

namespace tilesieve {
namespace {

using moe::BFloat16Bits;
using moe::Layer;

BFloat16Bits* checked_destination(const Layer& layer, const Tensor& out, Workspace workspace) {
  moe::check_array("out", out, layer.device, moe::kBFloat16, {layer.routes.tokens, layer.hidden},
                   moe::kVectorAlignment);
  runtime::check_workspace(workspace, workspace_bytes(layer));
  return runtime::data<BFloat16Bits>(out);
}

}  // namespace

std::size_t moe::workspace_bytes(const Layer& layer) {
  return on_cpu(layer.device) ? cpu::workspace_bytes(layer) : gpu::workspace_bytes(layer);
}

void moe::forward(const Layer& layer, const Tensor& out, Workspace workspace, Stream stream) {
  BFloat16Bits* destination = checked_destination(layer, out, workspace);
  if (on_cpu(layer.device)) {
    cpu::forward(layer, destination, workspace);
  } else {
    gpu::forward(layer, destination, workspace, stream);
  }
}

std::size_t experts_workspace(const Experts& experts, const RoutedTokens& tokens) {
  return workspace_bytes(moe::checked_layer(experts, tokens));
}

void experts_forward(const Experts& experts, const RoutedTokens& tokens, const Tensor& out,
                     Workspace workspace, Stream stream) {
  const Layer layer = moe::checked_layer(experts, tokens);
  if (runtime::debug_can_read(layer.device, stream)) {
    moe::check_ids(layer.routes, layer.total_experts, tokens.ids, stream);
  }
  moe::forward(layer, out, workspace, stream);
}

void moe::repeat_products(const Experts& experts, const RoutedTokens& tokens, const Tensor& out,
                          Workspace workspace, Stream stream) {
  const Layer layer = checked_layer(experts, tokens);
  runtime::require<Unsupported>(!on_cpu(layer.device), "only a GPU can repeat the products alone");
  gpu::forward(layer, checked_destination(layer, out, workspace), workspace, stream,
               gpu::Extent::kProductsAlone);
}

}  // namespace tilesieve
