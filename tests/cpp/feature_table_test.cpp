// Holds the table in docs/features.md to what the library does, cell by cell and dtype by dtype.
#include <fstream>
#include <map>
#include <set>
#include <sstream>

#include "fake_gpu.h"
#include "feature_calls.h"

namespace tilesieve::fixtures {
namespace {

using Cell = std::set<std::string>;

struct Row {
  Cell cpu;
  Cell warp_level;
  Cell hopper;
  Cell decoding;
};

// By "operator | feature".
std::map<std::string, Row> read_table() {
  std::ifstream page(DOCS_FOLDER "/features.md");
  std::string line;
  while (std::getline(page, line) &&
         line != "| Operator | Feature | CPU | Warp-level | Hopper | Decoding |") {
  }
  std::getline(page, line);  // the rule under the header

  std::map<std::string, Row> rows;
  while (std::getline(page, line) && line.starts_with('|')) {
    const std::size_t end_of_name = line.find(" |", line.find(" | ") + 1);
    Row& row = rows[line.substr(2, end_of_name - 2)];
    std::istringstream words(line.substr(end_of_name + 2));
    for (Cell* cell : {&row.cpu, &row.warp_level, &row.hopper, &row.decoding}) {
      for (std::string word; words >> word && word != "|";) {
        if (word != "-") cell->insert(word);
      }
    }
  }
  return rows;
}

std::vector<Features> of_sizes(const Features& base, std::initializer_list<std::pair<int, int>> sizes) {
  std::vector<Features> calls;
  for (const auto& [size, value_size] : sizes) {
    calls.push_back(base);
    calls.back().size = size;
    calls.back().value_size = value_size;
  }
  return calls;
}

// The calls that stand for each row.
std::map<std::string, std::vector<Features>> examples() {
  constexpr Operator kGrid = Operator::kNeighborhood;
  const std::vector<GridAxis> large = {{16, 13}, {16, 13}};
  const std::vector<GridAxis> small = {{16, 3}, {16, 3}};
  const std::string masked = "`attention` | ";
  const std::string grid = "`neighborhood_attention` | ";
  return {
      {masked + "no mask, or `causal`", {{}, {.masking = Masking::kCausal}}},
      {masked + "interval masks, such as documents and windows",
       {{.masking = Masking::kIntervals}, {.masking = Masking::kWindow}}},
      {masked + "block masks", {{.masking = Masking::kBlocks}}},
      {masked + "grouped KV heads, `sink`, `softcap`", {{.heads = 2}, {.sink = true}, {.softcap = 30}}},
      {masked + "`block_maxima`", {{.maxima = true}, {.masking = Masking::kWindow, .maxima = true}}},
      {masked + "misaligned inputs", {{.misaligned = true}}},
      {masked + "sizes that are multiples of 16 up to 128", of_sizes({}, {{16, 16}, {48, 112}, {128, 128}})},
      {masked + "other multiples of 8 up to 256",
       of_sizes({}, {{8, 8}, {64, 72}, {144, 144}, {192, 128}, {256, 256}})},
      {masked + "512/512 and 576/512", of_sizes({}, {{512, 512}, {576, 512}})},
      {masked + "other sizes up to 576", of_sizes({}, {{7, 7}, {64, 100}, {264, 264}, {576, 576}})},
      {masked + "deterministic gradients",
       {{.deterministic = true},
        {.heads = 2, .masking = Masking::kBlocks, .deterministic = true},
        {.size = 256, .masking = Masking::kCausal, .deterministic = true}}},
      {"`decode_attention` | used lengths, pages, windows and masks",
       {{.op = Operator::kDecode}, {.op = Operator::kDecode, .masking = Masking::kBlocks, .paged = true}}},
      {grid + "large windows, with strides, dilation or causality",
       {{.op = kGrid, .axes = large},
        {.op = kGrid, .axes = {{400, 170, 4, 2, true}}},
        {.op = kGrid, .axes = {{6, 6, 2}, {7, 6}, {6, 5}}}}},
      {grid + "key masks and extra keys", {{.op = kGrid, .axes = large, .extra_keys = true}}},
      {grid + "other sizes that Hopper takes in `attention`",
       of_sizes({.op = kGrid, .axes = large}, {{72, 72}, {192, 128}, {576, 512}})},
      {grid + "[small windows](warp-level-kernels.md)", {{.op = kGrid, .axes = small}}},
      {grid + "a dilation that does not divide its axis", {{.op = kGrid, .axes = {{401, 170, 1, 2}}}}},
      {grid + "`bias`", {{.op = kGrid, .axes = large, .bias = true}}},
      {grid + "deterministic gradients", {{.op = kGrid, .deterministic = true, .axes = large}}},
      {grid + "a deterministic gradient of `bias`",
       {{.op = kGrid, .deterministic = true, .axes = large, .bias = true}}},
      {"`neighborhood_scores`, `neighborhood_sum` | any window",
       {{.op = Operator::kUnfused, .axes = small}, {.op = Operator::kUnfused, .axes = large}}},
  };
}

constexpr DLDataType kBFloat16 = {kDLBfloat, 16, 1};
constexpr std::array<std::pair<const char*, DLDataType>, 5> kDtypes = {{{"f64", {kDLFloat, 64, 1}},
                                                                        {"f32", {kDLFloat, 32, 1}},
                                                                        {"f16", {kDLFloat, 16, 1}},
                                                                        {"bf16", kBFloat16},
                                                                        {"e4m3", {kDLFloat8_e4m3fn, 8, 1}}}};
constexpr DLDevice kCpu = {kDLCPU, 0};
constexpr DLDevice kAmpere = {kDLCUDA, fake_cuda::kAmpere};
constexpr DLDevice kHopper = {kDLCUDA, fake_cuda::kHopper};
constexpr int kManyQueries = 17;
constexpr int kFewQueries = 16;

enum class Pass : std::uint8_t { kForward, kBackward };

// An outcome is "refused", or the back end and the dtype as the table spells it.
std::string promised(const Row& row, DLDevice device, int queries, Pass pass, Operator op,
                     const std::string& dtype) {
  if (pass == Pass::kBackward && dtype == "e4m3") return "refused";
  std::vector<std::pair<std::string, const Cell*>> in_order;
  if (device.device_type == kDLCPU) {
    in_order.emplace_back("CPU ", &row.cpu);
  } else {
    const bool hopper = device.device_id == fake_cuda::kHopper;
    const bool in_fp8 = hopper && dtype == "e4m3" && row.hopper.contains(dtype);
    if (op == Operator::kDecode || (queries == kFewQueries && pass == Pass::kForward && !in_fp8)) {
      in_order.emplace_back("Decoding ", &row.decoding);
    }
    if (hopper) in_order.emplace_back("Hopper ", &row.hopper);
    in_order.emplace_back("Warp-level ", &row.warp_level);
  }
  for (const auto& [name, cell] : in_order) {
    for (const std::string& spelling : {dtype, '(' + dtype + ')'}) {
      if (cell->contains(spelling)) return name + spelling;
    }
  }
  return "refused";
}

bool launched(std::string_view piece) {
  return std::ranges::any_of(fake_cuda::state().launches, [&](const fake_cuda::Launch& launch) {
    return launch.cubin.find(piece) != std::string::npos;
  });
}

std::string observed(const Features& features, DLDevice device, int queries, Pass pass,
                     const std::pair<const char*, DLDataType>& named_dtype) {
  const auto& [name, dtype] = named_dtype;
  fake_cuda::state().launches.clear();
  std::size_t scratch = 0;
  try {
    FeatureCall call(features, device, dtype, queries);
    if (pass == Pass::kForward) {
      scratch = call.forward();
    } else {
      call.backward();
    }
  } catch (const Unsupported&) {
    return "refused";
  } catch (const InvalidArgument& error) {
    const std::string message = error.what();
    return message.starts_with("q has dtype") || message.starts_with("weights has dtype") ? "refused"
                                                                                          : message;
  }

  std::string outcome;
  if (fake_cuda::state().launches.empty()) outcome += "CPU ";
  if (launched("attention/decode/")) outcome += "Decoding ";
  if (launched("attention/sm90_")) outcome += "Hopper ";
  if (launched("attention/sm80_")) outcome += "Warp-level ";
  const bool copied_on_cpu = device.device_type == kDLCPU && dtype.bits == 8 &&
                             scratch > FeatureCall(features, device, kBFloat16, queries).forward();
  return outcome + (copied_on_cpu || launched("attention/widen") ? '(' + std::string(name) + ')' : name);
}

void check_row(const Row& row, const Features& features) {
  std::vector<Pass> passes;
  if (!features.deterministic) passes.push_back(Pass::kForward);
  if (features.op != Operator::kDecode) passes.push_back(Pass::kBackward);

  std::set<std::string> outcomes;
  for (const DLDevice device : {kCpu, kAmpere, kHopper}) {
    for (const int queries : {kFewQueries, kManyQueries}) {
      if (queries == kFewQueries && !features.axes.empty()) continue;  // a grid has its own number
      for (const Pass pass : passes) {
        for (const auto& dtype : kDtypes) {
          const std::string outcome = observed(features, device, queries, pass, dtype);
          EXPECT_EQ(outcome, promised(row, device, queries, pass, features.op, dtype.first))
              << dtype.first << (pass == Pass::kForward ? " forward" : " backward") << ", " << queries
              << " queries, sizes " << features.size << '/' << features.value_size << ", on " << device;
          outcomes.insert(outcome);
        }
      }
    }
  }
  // No cell may promise what no call reaches.
  for (const auto& [name, cell] : {std::pair("CPU ", row.cpu), std::pair("Warp-level ", row.warp_level),
                                   std::pair("Hopper ", row.hopper), std::pair("Decoding ", row.decoding)}) {
    for (const std::string& word : cell) EXPECT_THAT(outcomes, ::testing::Contains(name + word));
  }
}

using FeatureTable = FakeGpu;

TEST_F(FeatureTable, EveryCellNamesTheDtypesThatItsBackEndServes) {
  fake_cuda::state().static_shared_bytes = 0;
  const auto table = read_table();
  const auto calls = examples();
  for (const auto& [name, row] : table) EXPECT_TRUE(calls.contains(name)) << "no call stands for " << name;
  for (const auto& [name, each_call] : calls) {
    SCOPED_TRACE(name);
    ASSERT_TRUE(table.contains(name)) << "docs/features.md has no such row";
    for (const Features& features : each_call) check_row(table.at(name), features);
  }
}

}  // namespace
}  // namespace tilesieve::fixtures
