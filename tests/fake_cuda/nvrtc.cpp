// The "cubin" of a program is its source followed by its options, one a line.
#include <algorithm>
#include <array>
#include <span>
#include <string>

#include "fake_cuda/fake_cuda.h"

using fake_cuda::state;

struct Program {
  std::string cubin;
  std::string log;
};

namespace {

constexpr std::array kArchitectures{75, 80, 89, 90, 100, 120};

int give_size(const std::string& text, std::size_t* bytes) {
  *bytes = text.size() + 1;
  return 0;
}

int give(const std::string& text, char* destination) {
  std::copy_n(text.c_str(), text.size() + 1, destination);
  return 0;
}

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) {
  *major = state().nvrtc_major;
  *minor = state().nvrtc_minor;
  return 0;
}

const char* nvrtcGetErrorString(int) { return "NVRTC_ERROR_COMPILATION"; }

int nvrtcGetNumSupportedArchs(int* count) {
  *count = kArchitectures.size();
  return 0;
}

int nvrtcGetSupportedArchs(int* architectures) {
  std::ranges::copy(kArchitectures, architectures);
  return 0;
}

int nvrtcCreateProgram(Program** program, const char* source, const char*, int, const char* const*,
                       const char* const*) {
  *program = new Program{.cubin = source};
  return 0;
}

int nvrtcDestroyProgram(Program** program) {
  delete *program;
  return 0;
}

int nvrtcAddNameExpression(Program*, const char*) { return 0; }

int nvrtcCompileProgram(Program* program, int count, const char* const* options) {
  ++state().compilations;
  if (state().while_compiling != nullptr) state().while_compiling();
  for (const char* option : std::span(options, count)) (program->cubin += '\n') += option;
  program->log = "ptxas info : fake\n";
  return 0;
}

int nvrtcGetLoweredName(Program*, const char*, const char** name) {
  *name = "_Z6kernel";
  return 0;
}

int nvrtcGetProgramLogSize(Program* program, std::size_t* bytes) { return give_size(program->log, bytes); }
int nvrtcGetProgramLog(Program* program, char* log) { return give(program->log, log); }
int nvrtcGetCUBINSize(Program* program, std::size_t* bytes) { return give_size(program->cubin, bytes); }
int nvrtcGetCUBIN(Program* program, char* cubin) { return give(program->cubin, cubin); }

}  // extern "C"
