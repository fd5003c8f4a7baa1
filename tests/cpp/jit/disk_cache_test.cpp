#include "jit/disk_cache.hpp"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <fstream>
#include <iterator>
#include <set>
#include <thread>
#include <vector>

#include <tilewise/error.hpp>

#include "support/environment.hpp"
#include "support/errors.hpp"

namespace tilewise::jit {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using test::throws;

constexpr uid_t kNobody = 65534;

class DiskCache : public testing::Test {
 protected:
  void store() const { store_entry(folder, name, binary); }
  [[nodiscard]] bool hits() const { return load_entry(folder, name).has_value(); }

  [[nodiscard]] std::string entry_bytes() const {
    std::string bytes(fs::file_size(folder / name), '\0');
    std::ifstream(folder / name).read(bytes.data(), std::ssize(bytes));
    return bytes;
  }
  void overwrite_entry(const std::string& bytes) const { std::ofstream(folder / name) << bytes; }
  [[nodiscard]] auto file_count() const {
    return std::distance(fs::directory_iterator(folder), fs::directory_iterator());
  }

  test::TemporaryFolder root;
  fs::path folder = root.path() / "caches" / "tilewise";
  std::string name = "entry.kernel";
  Binary binary = {.code = "machine\0code\n"s, .log = "0 bytes spill\n"};
};

TEST_F(DiskCache, ReturnsWhatWasStored) {
  EXPECT_FALSE(hits());
  store();
  const Binary loaded = load_entry(folder, name).value_or(Binary{});
  EXPECT_EQ(loaded.code, binary.code);
  EXPECT_EQ(loaded.log, binary.log);
  EXPECT_TRUE(loaded.from_cache);
  EXPECT_EQ(file_count(), 1);
}

TEST_F(DiskCache, CreatesAPrivateFolderWhateverTheUmask) {
  const mode_t previous = umask(0);
  store_entry(folder / "", name, binary);
  umask(previous);
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
  EXPECT_TRUE(hits());
}

TEST_F(DiskCache, MissesWhenAnyByteIsChangedOrCutOff) {
  store();
  const std::string whole = entry_bytes();
  for (std::size_t place = 0; place < whole.size(); ++place) {
    std::string changed = whole;
    changed[place] ^= 1;
    overwrite_entry(changed);
    EXPECT_FALSE(hits()) << "changed at " << place;
    overwrite_entry(whole.substr(0, place));
    EXPECT_FALSE(hits()) << "cut at " << place;
  }
  overwrite_entry(whole + '\0');
  EXPECT_FALSE(hits());
  overwrite_entry(whole);
  EXPECT_TRUE(hits());
}

TEST_F(DiskCache, MissesAnEntryUnderAnotherName) {
  store();
  fs::copy_file(folder / name, folder / "other.kernel");
  EXPECT_FALSE(load_entry(folder, "other.kernel"));
}

TEST_F(DiskCache, DistrustsWhatOthersCanWrite) {
  store();
  for (const fs::perms others : {fs::perms::group_write, fs::perms::others_write}) {
    fs::permissions(folder, others, fs::perm_options::add);
    EXPECT_FALSE(hits());
    EXPECT_TRUE(throws<Error>([&] { store(); }, {folder.string(), "other users can write"}));
    fs::permissions(folder, others, fs::perm_options::remove);
  }
  EXPECT_TRUE(hits());
  fs::permissions(folder / name, fs::perms::others_write, fs::perm_options::add);
  EXPECT_FALSE(hits());
}

TEST_F(DiskCache, DistrustsAnotherUsersFolder) {
  store();
  if (geteuid() == kNobody || chown(folder.c_str(), kNobody, kNobody) != 0) {
    GTEST_SKIP() << "only root can give a folder away";
  }
  EXPECT_FALSE(hits());
  EXPECT_TRUE(throws<Error>([&] { store(); }, {"another user"}));
}

TEST_F(DiskCache, ReadsFromAReadOnlyFolder) {
  const mode_t previous = umask(022);
  store();
  umask(previous);
  fs::permissions(root.path(), fs::perms(0755));
  fs::permissions(folder, fs::perms(0555));
  // Root ignores permissions, so it plays the user of an image that root filled.
  const uid_t self = geteuid();
  ASSERT_EQ(seteuid(self == 0 ? kNobody : self), 0);
  EXPECT_TRUE(hits());
  EXPECT_TRUE(throws<Error>([&] { store(); }, {folder.string(), "Permission denied"}));
  ASSERT_EQ(seteuid(self), 0);
  fs::permissions(folder, fs::perms::owner_all);
}

TEST_F(DiskCache, LeavesNothingBehindWhenSpaceRunsOut) {
  rlimit previous = {};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &previous), 0);
  const rlimit ten_bytes = {10, previous.rlim_max};
  const auto previous_handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &ten_bytes), 0);
  const testing::AssertionResult refused = throws<Error>([&] { store(); }, {"cannot write"});
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &previous), 0);
  std::signal(SIGXFSZ, previous_handler);
  EXPECT_TRUE(refused);
  EXPECT_EQ(file_count(), 0);
}

TEST_F(DiskCache, AlwaysHitsWhileWritersRace) {
  binary.code.assign(100'000, 'x');
  store();
  std::atomic<int> misses = 0;
  {
    std::array<std::jthread, 4> threads;
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int round = 0; round < 50; ++round) {
          store();
          misses += hits() ? 0 : 1;
        }
      });
    }
  }
  EXPECT_EQ(misses, 0);
  EXPECT_EQ(file_count(), 1);
}

TEST(EntryName, ChangesWithEveryInput) {
  const std::array<Header, 4> headers = {{{"a", "bc"}, {"a", "bd"}, {"b", "bc"}, {"ab", "c"}}};
  const auto header = [&](int index) { return std::span(headers).subspan(index, 1); };
  const std::vector<std::string> flags = {"-x"};
  const Program program = {"kernel", "source", header(0), "sm_90a"};
  const std::vector<std::string> names = {
      entry_name(program, flags, "13.0"),
      entry_name(program, flags, "13.1"),
      entry_name(program, std::vector{"-y"s}, "13.0"),
      entry_name({"kernel", "other", header(0), "sm_90a"}, flags, "13.0"),
      entry_name({"kernel", "source", header(0), "sm_80"}, flags, "13.0"),
      entry_name({"kernel", "source", header(1), "sm_90a"}, flags, "13.0"),
      entry_name({"kernel", "source", header(2), "sm_90a"}, flags, "13.0"),
      entry_name({"kernel", "source", header(3), "sm_90a"}, flags, "13.0"),
  };
  EXPECT_EQ(std::set(names.begin(), names.end()).size(), names.size());
  EXPECT_EQ(entry_name(program, flags, "13.0"), names.front());
}

TEST(EntryName, IsAPlainFileName) {
  const std::string name = entry_name({"../f<1>" + std::string(300, 'x'), "", {}, ""}, {}, "");
  EXPECT_TRUE(name.starts_with("___f_1_xxx")) << name;
  EXPECT_LT(name.size(), 200U);
}

TEST(CacheFolder, FollowsTheEnvironment) {
  const test::ScopedVariable no_own("TILEWISE_CACHE_DIR", std::nullopt);
  const test::ScopedVariable no_caches("XDG_CACHE_HOME", std::nullopt);
  const test::ScopedVariable no_home("HOME", std::nullopt);
  EXPECT_TRUE(throws<Error>([] { store_entry(cache_folder(), "a", {}); }, {"TILEWISE_CACHE_DIR"}));
  const test::ScopedVariable home("HOME", "/home/ada");
  EXPECT_EQ(cache_folder(), "/home/ada/.cache/tilewise");
  const test::ScopedVariable caches("XDG_CACHE_HOME", "/caches");
  EXPECT_EQ(cache_folder(), "/caches/tilewise");
  const test::ScopedVariable own("TILEWISE_CACHE_DIR", "/kernels");
  EXPECT_EQ(cache_folder(), "/kernels");
}

}  // namespace
}  // namespace tilewise::jit
