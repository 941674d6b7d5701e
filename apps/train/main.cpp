#include "apps/train/command_line.h"

int main(int argc, char** argv) { meshtrain::app::run_command_line(argc, argv); }
