target_sources(tilewise PRIVATE scheduler.cpp)
