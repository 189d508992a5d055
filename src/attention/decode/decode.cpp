// The public entry points of decoding.
#include "tilesieve/decode.h"

#include "attention/checks.h"
#include "attention/decode/checks.h"
#include "attention/decode/cpu.h"
#include "attention/decode/gpu.h"
#include "runtime/workspace.h"

namespace tilesieve {
namespace {

namespace decode = attention::decode;

bool is_on_cpu(const decode::Call& call) { return call.problem.device.device_type == kDLCPU; }

std::size_t workspace_bytes(const decode::Call& call) {
  if (call.rows() == 0) return 0;
  return is_on_cpu(call) ? decode::cpu_workspace(call) : decode::gpu_workspace(call);
}

}  // namespace

std::size_t decode_attention_workspace(const DecodeInputs& inputs) {
  return workspace_bytes(decode::checked_call(inputs));
}

void decode_attention(const DecodeInputs& inputs, const AttentionOutputs& outputs, Workspace workspace,
                      Stream stream) {
  const decode::Call call = decode::checked_call(inputs);
  const attention::Results results = checked_results(call.problem, outputs, attention::Access::kWrite);
  runtime::check_workspace(workspace, workspace_bytes(call));
  if (call.rows() == 0) return;
  check_values(inputs, call, stream);
  if (is_on_cpu(call)) {
    run_on_cpu(call, results, workspace);
  } else {
    run_on_gpu(call, results, workspace, stream);
  }
}

}  // namespace tilesieve
