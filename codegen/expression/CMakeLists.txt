add_library(optstate_expression STATIC lexer.cpp names.cpp parser.cpp reads.cpp text.cpp)
target_include_directories(optstate_expression PUBLIC .. ${PROJECT_SOURCE_DIR}/include)
set_target_properties(optstate_expression PROPERTIES POSITION_INDEPENDENT_CODE ON)
