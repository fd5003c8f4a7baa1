#include "jit/compiler.hpp"

#include <gtest/gtest.h>

#include <array>
#include <fstream>
#include <future>
#include <limits>

#include <tilewise/error.hpp>

#include "jit/nvrtc.hpp"
#include "support/environment.hpp"
#include "support/errors.hpp"

namespace tilewise::jit {
namespace {

namespace fs = std::filesystem;
using test::contains;
using test::throws;

constexpr int kAnyVersion = std::numeric_limits<int>::max();

// A concept and an unannotated function: C++20 and the default execution space are both on.
constexpr std::array<Header, 1> kHeaders = {{{"maths/twice.hpp", R"(
  template <class T> concept Word = sizeof(T) == 4;
  template <Word T> T twice(T x) { return x + x; })"}}};

class WithNvrtc : public testing::Test {
 protected:
  void SetUp() override {
    try {
      compiler = &Compiler::find(kAnyVersion);
    } catch (const Unavailable& error) {
      GTEST_SKIP() << error.what();
    }
  }

  [[nodiscard]] Binary build() const { return compiler->build(program); }

  test::TemporaryFolder root;
  fs::path cache = root.path() / "cache";
  test::ScopedVariable cache_variable = {"TILEWISE_CACHE_DIR", cache};
  const Compiler* compiler = nullptr;
  Program program = {"doubling", R"(
    #include "maths/twice.hpp"
    extern "C" __global__ void doubling(float* x) { *x = twice(*x); })",
                     kHeaders, "sm_90a"};
};

TEST_F(WithNvrtc, CompilesOnceAndKeepsTheReport) {
  const Binary first = build();
  EXPECT_FALSE(first.from_cache);
  EXPECT_EQ(first.cache_failure, "");
  EXPECT_TRUE(first.code.starts_with("\177ELF"));
  EXPECT_TRUE(contains(first.log, "'doubling' for 'sm_90a'"));
  EXPECT_TRUE(contains(first.log, "0 bytes spill stores"));

  const Binary second = build();
  EXPECT_TRUE(second.from_cache);
  EXPECT_EQ(second.code, first.code);
  EXPECT_EQ(second.log, first.log);
}

TEST_F(WithNvrtc, RecompilesWhenAHeaderChanges) {
  const Binary before = build();
  const std::array<Header, 1> edited = {
      {{"maths/twice.hpp", "float twice(float x) { return 3 * x; }"}}};
  program.headers = edited;
  const Binary after = build();
  EXPECT_FALSE(after.from_cache);
  EXPECT_NE(after.code, before.code);
}

TEST_F(WithNvrtc, RebuildsADamagedEntry) {
  const Binary original = build();
  fs::resize_file(fs::directory_iterator(cache)->path(), 500);
  const Binary rebuilt = build();
  EXPECT_FALSE(rebuilt.from_cache);
  EXPECT_EQ(rebuilt.code, original.code);
  EXPECT_TRUE(contains(rebuilt.log, "spill stores"));
  EXPECT_TRUE(build().from_cache);
}

TEST_F(WithNvrtc, CompilesWithoutAUsableCache) {
  std::ofstream(cache) << "a file where the folder should be";
  const Binary binary = build();
  EXPECT_TRUE(binary.code.starts_with("\177ELF"));
  EXPECT_TRUE(contains(binary.cache_failure, cache.string()));
}

TEST_F(WithNvrtc, CompilesFromManyThreads) {
  std::array<std::future<Binary>, 4> builds;
  for (auto& pending : builds) {
    pending = std::async(std::launch::async, [&] { return build(); });
  }
  const std::string cubin = build().code;
  for (auto& pending : builds) {
    EXPECT_EQ(pending.get().code, cubin);
  }
  EXPECT_TRUE(build().from_cache);
}

TEST_F(WithNvrtc, ReportsTheLogOfAFailure) {
  program.source = "int f() { return no_such_name; }";
  EXPECT_TRUE(throws<Error>([&] { return build(); }, {"doubling", "no_such_name"}));
  EXPECT_FALSE(fs::exists(cache));
}

TEST_F(WithNvrtc, NamesABadTarget) {
  for (const char* target : {"sm_7", "compute_90"}) {
    program.target = target;
    EXPECT_TRUE(throws<Error>([&] { return build(); }, {target}));
  }
}

TEST_F(WithNvrtc, TakesTheLibraryThatTheEnvironmentNames) {
  const test::ScopedVariable named("TILEWISE_NVRTC", compiler->path());
  const Nvrtc nvrtc = Nvrtc::search(kAnyVersion, {});
  EXPECT_EQ(nvrtc.path(), compiler->path());
  EXPECT_TRUE(throws<Unavailable>([&] { return Nvrtc::search(nvrtc.major_version() - 1, {}); },
                                  {"NVRTC " + nvrtc.version(), "the driver supports only"}));
}

TEST(NvrtcSearch, DoesNotReplaceALibraryThatWasNamed) {
  const auto search = [] { return Nvrtc::search(kAnyVersion, {}); };
  const test::ScopedVariable missing("TILEWISE_NVRTC", "/no/such/libnvrtc.so");
  EXPECT_TRUE(throws<Unavailable>(search, {"TILEWISE_NVRTC", "/no/such/libnvrtc.so"}));
  const test::ScopedVariable another_library("TILEWISE_NVRTC", "libm.so.6");
  EXPECT_TRUE(throws<Unavailable>(search, {"libm.so.6 has no function nvrtcVersion"}));
}

TEST(NvrtcSearch, SaysWhereItLooked) {
  const test::ScopedVariable unnamed("TILEWISE_NVRTC", std::nullopt);
  const test::ScopedVariable toolkit("CUDA_HOME", "/some/toolkit");
  const std::array<fs::path, 1> folders = {"/some/wheel/lib"};
  constexpr int kOlderThanAnySupported = 11;
  EXPECT_TRUE(throws<Unavailable>([&] { return Nvrtc::search(kOlderThanAnySupported, folders); },
                                  {"pip install", "/some/wheel/lib", "/some/toolkit/lib64"}));
}

}  // namespace
}  // namespace tilewise::jit
