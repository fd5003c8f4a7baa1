// An entry is: a checksum of its name and of the rest, the log, a NUL, the code.
#include "jit/disk_cache.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <system_error>

#include <tilewise/error.hpp>

#include "jit/digest.hpp"

namespace tilewise::jit {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kLongestLabel = 120;  // file names end at 255 bytes

[[noreturn]] void throw_errno(const char* action, const std::string& path) {
  const std::string reason = std::generic_category().message(errno);
  throw Error(std::string("cannot ") + action + " " + path + ": " + reason);
}

class File {
 public:
  // `path` is relative to `parent`, an open folder, so the folder that was checked is the one used.
  File(int parent, const fs::path& path, int flags)
      : path_(path), descriptor_(openat(parent, path.c_str(), flags | O_CLOEXEC, 0644)) {
    if (descriptor_ < 0) {
      throw_errno("open", path_);
    }
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { close(descriptor_); }

  [[nodiscard]] int descriptor() const { return descriptor_; }

  // Whoever can write here can run code on our GPU. Root can anyway, and builds container images.
  void require_trusted() const {
    const struct stat facts = status();
    if (facts.st_uid != geteuid() && facts.st_uid != 0) {
      throw Error(path_ + " is not trusted, since it belongs to another user");
    }
    if ((facts.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
      throw Error(path_ + " is not trusted, since other users can write to it (use chmod go-w)");
    }
  }

  [[nodiscard]] std::string read_all() const {
    std::string bytes(static_cast<std::size_t>(status().st_size), '\0');
    for (std::size_t done = 0; done < bytes.size();) {
      const ssize_t count = read(descriptor_, &bytes[done], bytes.size() - done);
      if (count <= 0) {
        throw_errno("read", path_);
      }
      done += static_cast<std::size_t>(count);
    }
    return bytes;
  }

  void write_all(std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t count = write(descriptor_, bytes.data(), bytes.size());
      if (count < 0) {
        throw_errno("write", path_);
      }
      bytes.remove_prefix(static_cast<std::size_t>(count));
    }
  }

 private:
  [[nodiscard]] struct stat status() const {
    struct stat facts = {};
    if (fstat(descriptor_, &facts) != 0) {
      throw_errno("examine", path_);
    }
    return facts;
  }

  std::string path_;
  int descriptor_;
};

std::string checksum(std::string_view name, std::string_view body) {
  return Digest().add(name).add(body).hex();
}

std::string encode(const std::string& name, const Binary& binary) {
  const std::string body = binary.log + '\0' + binary.code;
  return checksum(name, body) + body;
}

std::optional<Binary> decode(const std::string& name, std::string_view bytes) {
  if (bytes.size() <= Digest::kHexDigits) {
    return std::nullopt;
  }
  const std::string_view body = bytes.substr(Digest::kHexDigits);
  if (!bytes.starts_with(checksum(name, body))) {
    return std::nullopt;
  }
  const std::size_t log_size = body.find('\0');
  return Binary{.code = std::string(body.substr(log_size + 1)),
                .log = std::string(body.substr(0, log_size)),
                .from_cache = true};
}

void create_private_folder(const fs::path& folder) {
  const fs::path leaf = folder.has_filename() ? folder : folder.parent_path();
  std::error_code reported_by_mkdir;
  fs::create_directories(leaf.parent_path(), reported_by_mkdir);
  if (mkdir(leaf.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
    throw_errno("create", leaf.native());
  }
}

// Process ids repeat across containers and hosts that share a folder.
std::string temporary_name(const std::string& name) {
  std::random_device random;
  return name + "." + std::to_string(random()) + "-" + std::to_string(random()) + ".tmp";
}

fs::path path_from_environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? "" : value;
}

}  // namespace

fs::path cache_folder() {
  if (fs::path own = path_from_environment("TILEWISE_CACHE_DIR"); !own.empty()) {
    return own;
  }
  if (const fs::path caches = path_from_environment("XDG_CACHE_HOME"); caches.is_absolute()) {
    return caches / "tilewise";
  }
  const fs::path home = path_from_environment("HOME");
  return home.empty() ? home : home / ".cache" / "tilewise";
}

std::string entry_name(const Program& program, std::span<const std::string> flags,
                       std::string_view compiler_release) {
  Digest key;
  key.add(compiler_release).add(program.target).add(program.name).add(program.source);
  key.add(std::to_string(flags.size()));
  for (const std::string& flag : flags) {
    key.add(flag);
  }
  for (const Header& header : program.headers) {
    key.add(header.name).add(header.text);
  }

  std::string label = program.name.substr(0, kLongestLabel);
  std::ranges::replace_if(
      label, [](unsigned char letter) { return std::isalnum(letter) == 0; }, '_');
  return label + "-" + key.hex() + ".kernel";
}

std::optional<Binary> load_entry(const fs::path& folder, const std::string& name) {
  try {
    const File parent(AT_FDCWD, folder, O_RDONLY | O_DIRECTORY);
    parent.require_trusted();
    const File entry(parent.descriptor(), name, O_RDONLY | O_NONBLOCK);
    entry.require_trusted();
    return decode(name, entry.read_all());
  } catch (const Error&) {
    return std::nullopt;
  }
}

void store_entry(const fs::path& folder, const std::string& name, const Binary& binary) {
  if (folder.empty()) {
    throw Error("there is no cache folder: set HOME or TILEWISE_CACHE_DIR");
  }
  create_private_folder(folder);
  const File parent(AT_FDCWD, folder, O_RDONLY | O_DIRECTORY);
  parent.require_trusted();

  // No fsync: what a crash leaves half written fails its checksum.
  const std::string temporary = temporary_name(name);
  const int here = parent.descriptor();
  try {
    File(here, temporary, O_WRONLY | O_CREAT | O_EXCL).write_all(encode(name, binary));
    if (renameat(here, temporary.c_str(), here, name.c_str()) != 0) {
      throw_errno("replace", name);
    }
  } catch (const Error& error) {
    unlinkat(here, temporary.c_str(), 0);
    throw Error("in " + folder.string() + ", " + error.what());
  }
}

Binary cached(const std::string& name, const std::function<Binary()>& compile) {
  const fs::path folder = cache_folder();
  if (std::optional<Binary> found = load_entry(folder, name)) {
    return *std::move(found);
  }
  Binary binary = compile();
  try {
    store_entry(folder, name, binary);
  } catch (const Error& error) {
    binary.cache_failure = error.what();
  }
  return binary;
}

}  // namespace tilewise::jit
