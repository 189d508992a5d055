#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "fake_gpu.h"
#include "runtime/compiler.h"
#include "runtime/digest.h"
#include "runtime/files.h"

namespace tilesieve::runtime {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using fake_cuda::state;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::Optional;

class Cache : public FakeGpu {
 protected:
  Cache() {
    write("family/kernel.cuh", "#include <cuda/ptx>\n  #  include \"common/a.h\"\n#include \"sibling.h\"\n");
    write("family/sibling.h", "");
    write("common/a.h", "#include <common/b.h>  // a cycle\n");
    write("common/b.h", "#include \"common/a.h\"\n");
    write("common/unused.h", "");
  }

  void write(const fs::path& name, const std::string& more) const {
    fs::create_directories((tools.kernels / name).parent_path());
    std::ofstream(tools.kernels / name, std::ios::app) << more;
  }

  bool hits(int compute_capability = 90) const { return compile(spec, compute_capability).from_cache; }

  std::vector<fs::path> files() const { return {fs::directory_iterator(cache), fs::directory_iterator()}; }

  KernelSpec spec{"test", "#include \"family/kernel.cuh\"\n", "kernel<1>"};
};

// Runs `body` in a child process, with its result as the exit status.
template <class Body>
pid_t spawn(const Body& body) noexcept {
  const pid_t child = fork();
  if (child == 0) _exit(body());
  return child;
}

int wait_for(pid_t child) {
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

TEST_F(Cache, ReturnsWhatWasCompiled) {
  const Compilation first = compile(spec, 90);
  const Compilation second = compile(spec, 90);
  EXPECT_FALSE(first.from_cache);
  EXPECT_TRUE(second.from_cache);
  EXPECT_EQ(state().compilations, 1);
  EXPECT_EQ(second.binary.symbol, "_Z6kernel");
  EXPECT_EQ(second.binary.log, "ptxas info : fake\n");
  EXPECT_EQ(second.binary.cubin, first.binary.cubin);
  EXPECT_THAT(files(), ElementsAre(first.file));
}

TEST_F(Cache, KeyCoversEveryIncludedFileAndNoOther) {
  ASSERT_FALSE(hits());
  for (const char* name : {"family/kernel.cuh", "family/sibling.h", "common/a.h", "common/b.h"}) {
    write(name, "// edited\n");
    EXPECT_FALSE(hits()) << name;
  }
  write("common/unused.h", "// edited\n");
  EXPECT_TRUE(hits());
}

TEST_F(Cache, KeyCoversTheSpecTheOptionsAndTheTools) {
  ASSERT_FALSE(hits());
  EXPECT_FALSE(hits(80));
  spec.source += "struct Config;";
  EXPECT_FALSE(hits());
  spec.entry = "kernel<2>";
  EXPECT_FALSE(hits());
  set_debug_enabled(true);
  EXPECT_FALSE(hits());
  setenv("TILESIEVE_LINE_INFO", "1", 1);
  EXPECT_FALSE(hits());
  tools.library_versions = "newer";
  EXPECT_FALSE(hits());
  state().nvrtc_major = 12;
  state().nvrtc_minor = 8;
  EXPECT_FALSE(hits());
  EXPECT_TRUE(hits());
}

TEST_F(Cache, KeyIgnoresWhereThingsAreInstalled) {
  ASSERT_FALSE(hits());
  fs::rename(tools.kernels, folder / "moved");
  tools.kernels = folder / "moved";
  tools.library_headers = {folder / "elsewhere"};
  EXPECT_TRUE(hits());
}

TEST_F(Cache, SwitchesReachTheCompiler) {
  const auto options = [&](int compute_capability) { return compile(spec, compute_capability).binary.cubin; };
  EXPECT_THAT(options(90),
              AllOf(HasSubstr("=sm_90a\n"), Not(HasSubstr("TILESIEVE_DEBUG")), Not(HasSubstr("line-info"))));
  EXPECT_THAT(options(89), HasSubstr("=sm_89\n"));
  set_debug_enabled(true);
  setenv("TILESIEVE_LINE_INFO", "1", 1);
  EXPECT_THAT(options(90), AllOf(HasSubstr("-DTILESIEVE_DEBUG"), HasSubstr("--generate-line-info")));
  setenv("TILESIEVE_LINE_INFO", "yes", 1);
  EXPECT_THAT([&] { hits(); }, throws<InvalidArgument>("TILESIEVE_LINE_INFO is 'yes'", "0 or 1"));
}

TEST_F(Cache, DropsAKernelWhoseHeaderChangedDuringCompilation) {
  static const fs::path* kernels = nullptr;
  kernels = &tools.kernels;
  state().while_compiling = [] { std::ofstream(*kernels / "common/b.h", std::ios::app) << "// edited\n"; };
  ASSERT_FALSE(hits());
  EXPECT_THAT(files(), ElementsAre());
}

TEST_F(Cache, ReplacesAnEntryTruncatedOrDamagedAnywhere) {
  const fs::path file = compile(spec, 90).file;
  const std::string whole = read_file(file).value_or("");
  ASSERT_GT(whole.size(), Digest::kHexDigits);
  for (std::size_t position = 0; position < whole.size(); position += 3) {
    std::string flipped = whole;
    flipped[position] ^= 1;
    for (const std::string& damaged : {whole.substr(0, position), flipped}) {
      replace_file(file, damaged);
      ASSERT_FALSE(hits()) << position;
      ASSERT_EQ(read_file(file), whole);
    }
  }
}

TEST_F(Cache, RefusesAnotherKernelsEntry) {
  fs::rename(compile(spec, 80).file, compile(spec, 90).file);
  EXPECT_FALSE(hits());
}

TEST_F(Cache, EightProcessesCompileOnce) {
  state().while_compiling = [] { std::this_thread::sleep_for(200ms); };
  std::array<pid_t, 8> children{};
  for (pid_t& child : children) child = spawn([&] { return hits() ? 0 : 1; });
  int compilations = 0;
  for (const pid_t child : children) compilations += std::abs(wait_for(child));
  EXPECT_EQ(compilations, 1);
  EXPECT_EQ(files().size(), 1);
}

TEST_F(Cache, EightThreadsCompileOnce) {
  state().while_compiling = [] { std::this_thread::sleep_for(200ms); };
  {
    std::array<std::jthread, 8> threads;
    for (std::jthread& thread : threads) thread = std::jthread([&] { hits(); });
  }
  EXPECT_EQ(state().compilations, 1);
}

TEST_F(Cache, SurvivesAProcessKilledWhileCompiling) {
  const pid_t child = spawn([&] {
    state().while_compiling = [] { raise(SIGKILL); };
    return static_cast<int>(hits());
  });
  ASSERT_EQ(wait_for(child), -SIGKILL);
  ASSERT_EQ(files().at(0).extension(), ".lock");
  const Compilation compilation = compile(spec, 90);
  EXPECT_THAT(files(), ElementsAre(compilation.file));
  EXPECT_TRUE(hits());
}

TEST_F(Cache, StopsWaitingForAStuckHolder) {
  const FileLock stuck(folder / "lock", 0ms);
  const auto start = std::chrono::steady_clock::now();
  const FileLock impatient(folder / "lock", 50ms);
  EXPECT_GE(std::chrono::steady_clock::now() - start, 50ms);
}

TEST_F(Cache, WorksWhenTheDiskIsFull) {
  const pid_t child = spawn([&] {
    signal(SIGXFSZ, SIG_IGN);
    const rlimit few_bytes{16, 16};
    setrlimit(RLIMIT_FSIZE, &few_bytes);
    const Compilation compilation = compile(spec, 90);
    return compilation.cache_error && !compilation.binary.cubin.empty() ? 0 : 1;
  });
  EXPECT_EQ(wait_for(child), 0);
  EXPECT_THAT(files(), ElementsAre());
}

TEST_F(Cache, ServesAndCompilesWhenReadOnly) {
  ASSERT_FALSE(hits());
  fs::permissions(cache, fs::perms::owner_write, fs::perm_options::remove);
  const pid_t child = spawn([&] {
    // Root may write anywhere until it gives up its capabilities.
    __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
    std::array<__user_cap_data_struct, 2> none{};
    syscall(SYS_capset, &header, none.data());
    const Compilation other = compile(spec, 80);
    return hits() && !other.binary.cubin.empty() && other.cache_error ? 0 : 1;
  });
  EXPECT_EQ(wait_for(child), 0);
  fs::permissions(cache, fs::perms::owner_write, fs::perm_options::add);
}

TEST_F(Cache, NamesAFolderThatCannotBeMade) {
  std::ofstream(cache) << "a file";
  EXPECT_THAT(compile(spec, 90).cache_error,
              Optional(AllOf(HasSubstr(cache.string()), HasSubstr("TILESIEVE_CACHE_DIR"))));
}

TEST_F(Cache, WorksWithNoHomeFolder) {
  const pid_t child = spawn([&] {
    for (const char* name : {"TILESIEVE_CACHE_DIR", "XDG_CACHE_HOME", "HOME"}) unsetenv(name);
    const Compilation compilation = compile(spec, 90);
    return compilation.file.empty() && compilation.cache_error ? 0 : 1;
  });
  EXPECT_EQ(wait_for(child), 0);
}

TEST_F(Cache, RefusesAnUnsuitableNvrtc) {
  const auto first_call = [&] { hits(); };
  EXPECT_THAT([&] { hits(121); },
              throws<Unsupported>("NVRTC 13.0", "does not know sm_121a", "TILESIEVE_NVRTC"));
  state().nvrtc_minor = 1;
  EXPECT_THAT(first_call, throws<std::runtime_error>("builtins", "libnvrtc-builtins.so.13.1"));
  state().nvrtc_major = 11;
  EXPECT_THAT(first_call, throws<std::runtime_error>("NVRTC 11.1", "needs 12 or later"));
  tools.nvrtc = "libm.so.6";
  EXPECT_THAT(first_call, throws<std::runtime_error>("needs NVRTC", "nvrtcVersion"));
  tools.nvrtc = folder / "absent.so";
  EXPECT_THAT(first_call, throws<std::runtime_error>("cannot load NVRTC", "absent.so"));
}

TEST(Digest, TellsPiecesApart) {
  EXPECT_NE(Digest().add("ab").add("c").hex(), Digest().add("a").add("bc").hex());
}

}  // namespace
}  // namespace tilesieve::runtime
