// Threads, and the choice of instruction set.
#include <algorithm>
#include <thread>

#include "paths.hpp"
#include "reference.hpp"

namespace tilewise::cpu_test {
namespace {

// The thread count changes their blocks' rows, or heads. The last two have their keys split.
std::vector<Call> shared_calls() {
  std::vector calls{Call(DType::Float32, {.queries = 700, .keys = 700, .dim = 8}),
                    Call(DType::BFloat16, {.queries = 100, .keys = 2200, .dim = 8}),
                    Call(DType::Float32, {.keys = 2100, .heads = 10, .kv_heads = 5, .dim = 16})};
  calls[0].options = {.causal = true, .window_left = 333};
  calls[1].options.causal = true;
  calls[1].alibi_slopes = vector_of(DType::Float32, {0.001});
  return calls;
}

void expect_same_bits(const Output& a, const Output& b) {
  EXPECT_EQ(a.out.values(), b.out.values());
  EXPECT_EQ(a.lse.values(), b.lse.values());
}

template <class Expected>
std::string error_from(const Call& call) {
  try {
    (void)call.run();
  } catch (const Expected& error) {
    return error.what();
  }
  return "no error";
}

TEST(CpuThreads, TheirNumberChangesNoBit) {
  for (const Call& call : shared_calls()) {
    on_every_instruction_set([&] {
      const Output alone = call.run({.threads = 1});
      for (const int threads : {0, 2, 5}) {
        expect_same_bits(call.run({.threads = threads}), alone);
      }
    });
  }
}

TEST(CpuThreads, ASerialLoopMayReplaceOpenMp) {
  for (const Call& call : shared_calls()) {
    int most_tasks = 0;
    const ParallelFor backwards = [&](int count, const std::function<void(int)>& task) {
      most_tasks = std::max(most_tasks, count);
      while (count > 0) {
        task(--count);
      }
    };
    expect_same_bits(call.run({.threads = 3, .parallel_for = backwards}), call.run());
    EXPECT_EQ(most_tasks, 3);
  }
}

TEST(CpuThreads, TheCallersThreadsMayReplaceOpenMp) {
  const ParallelFor one_thread_each = [](int count, const std::function<void(int)>& task) {
    std::vector<std::jthread> threads;
    threads.reserve(count);
    for (int index = 0; index < count; ++index) {
      threads.emplace_back(task, index);
    }
  };
  for (const Call& call : shared_calls()) {
    expect_same_bits(call.run({.threads = 4, .parallel_for = one_thread_each}), call.run());
  }
}

TEST(CpuInstructionSets, TheBestSupportedOneIsTheDefault) {
  const ScopedVariable unforced("TILEWISE_CPU_ISA", "");
  bool found = false;
  for (const cpu::InstructionSetStatus& set : cpu::instruction_sets()) {
    EXPECT_EQ(set.selected, !found && set.missing.empty()) << set.name;
    found = found || set.selected;
  }
  EXPECT_TRUE(found);
}

TEST(CpuInstructionSets, AForcedOneIsSelectedOrRefused) {
  const Call call(DType::Float32, {});
  for (const cpu::InstructionSetStatus& forced : cpu::instruction_sets()) {
    const ScopedVariable variable("TILEWISE_CPU_ISA", forced.name);
    for (const cpu::InstructionSetStatus& set : cpu::instruction_sets()) {
      EXPECT_EQ(set.selected, set.name == forced.name && set.missing.empty());
    }
    EXPECT_PRED_FORMAT2(testing::IsSubstring, forced.missing.empty() ? "no error" : forced.missing,
                        error_from<Unavailable>(call));
  }
}

TEST(CpuInstructionSets, AnUnknownNameIsAnError) {
  const ScopedVariable variable("TILEWISE_CPU_ISA", "sse9");
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "TILEWISE_CPU_ISA is 'sse9'; expected one of ",
                      error_from<InvalidArgument>(Call(DType::Float32, {})));
}

TEST(CpuOverrides, AValueOutOfRangeIsAnError) {
  for (const char* overrides :
       {"splits=0", "cpu_tile_keys=100", "cpu_block_panels=65", "cpu_narrow=2"}) {
    const ScopedVariable variable("TILEWISE_FORCE", overrides);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, overrides,
                        error_from<InvalidArgument>(Call(DType::Float32, {})));
  }
}

TEST(CpuOverrides, AMisspeltOneIsAnError) {
  for (const auto& [overrides, cause] :
       {std::pair{"splits=2,split=2", "'split', which names no"},
        std::pair{"gather", "'gather'; expected name=integer"},
        std::pair{"=3", "expected name=integer"}, std::pair{",gather=1,", "no error"}}) {
    const ScopedVariable variable("TILEWISE_FORCE", overrides);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, cause,
                        error_from<InvalidArgument>(Call(DType::Float32, {})));
  }
}

// Each path sums in its own order. Equal bits would mean that the other tests force nothing.
TEST(CpuOverrides, TheyReachTheKernels) {
  const Call call(DType::Float32, {.batch = 10, .queries = 2, .keys = 600});
  const ScopedVariable unforced("TILEWISE_FORCE", "");
  const std::vector<double> usual = call.run().out.values();
  for (const char* overrides : {"splits=3", "cpu_tile_keys=256", "cpu_narrow=0"}) {
    const ScopedVariable variable("TILEWISE_FORCE", overrides);
    EXPECT_NE(call.run().out.values(), usual) << overrides;
  }
}

}  // namespace
}  // namespace tilewise::cpu_test
