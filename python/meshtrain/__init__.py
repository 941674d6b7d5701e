"""The wheel's `meshtrain` command. The program itself is bin/meshtrain, beside this file."""
