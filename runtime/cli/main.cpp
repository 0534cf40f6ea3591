// optstate: looks into, checks, compares and converts checkpoints.

#include "cli/commands.hpp"

int main(int argc, char** argv) { return optstate::cli::run(argc, argv, {}); }
