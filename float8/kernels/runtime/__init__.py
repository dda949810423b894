"""What every kernel needs in order to run: compilers, their cache, launching, and facts about the device."""
