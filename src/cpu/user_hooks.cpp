#include "cpu/user_hooks.hpp"

#include <map>
#include <mutex>

#include "cpu/backend.hpp"
#include "cpu/instruction_set.hpp"
#include "jit/host_compiler.hpp"
#include "problem/user_variant.hpp"

namespace tilewise::cpu {
namespace {

// Its own lock, so that compiling one variant holds up no other.
struct Slot {
  std::mutex mutex;
  UserHooks hooks = {};
};

Slot& slot_for(const jit::Program& program) {
  static std::mutex mutex;
  static std::map<std::string, Slot> slots;
  const std::scoped_lock lock(mutex);
  return slots[program.target + program.source];
}

jit::Program program_of(const core::AttentionProblem& problem) {
  const InstructionSet& set = select_set();
  const char* real = problem.out.type == core::Element::Float64 ? "double" : "float";
  return {.name = "a variant on the CPU",
          .source = "#include \"cpu/user/loops.hpp\"\n" +
                    problem.features.get<core::UserVariant>().code->text +
                    "using namespace tilewise;\n"
                    "extern \"C\" [[gnu::visibility(\"default\")]]\n"
                    "void find_hooks(cpu::UserHooks* hooks) {\n"
                    "  *hooks = user::Loops<user::Hooks, " +
                    real + ", " + std::to_string(set.vector_bytes) + ">::table();\n}\n",
          .headers = hook_headers(),
          .target = std::string(set.compiler_flags)};
}

}  // namespace

const UserHooks& compiled_hooks(const core::AttentionProblem& problem) {
  const jit::Program program = program_of(problem);
  Slot& slot = slot_for(program);
  const std::scoped_lock lock(slot.mutex);
  if (slot.hooks.transform == nullptr) {
    jit::load_host_program(program).function<void (*)(UserHooks*)>("find_hooks")(&slot.hooks);
  }
  return slot.hooks;
}

void compile_variant(const core::AttentionProblem& problem) { compiled_hooks(problem); }

}  // namespace tilewise::cpu
