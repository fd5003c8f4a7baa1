# Fails if OBJECTS, built for the instruction set NAME, define a symbol outside its namespace: the
# linker could give that copy, with its wide instructions, to code that must run anywhere.
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECTS}
  OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TWi] [^\n]+" functions "${listing}")
if(NOT functions)
  message(FATAL_ERROR "nm lists no function in ${OBJECTS}")
endif()
string(LENGTH ${NAME} length)
list(FILTER functions EXCLUDE REGEX "8tilewise3cpu${length}${NAME}|NS_3cpu${length}${NAME}")
if(functions)
  message(FATAL_ERROR "Outside tilewise::cpu::${NAME}: ${functions}")
endif()
