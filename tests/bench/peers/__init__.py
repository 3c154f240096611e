"""Each peer as a program, on uvloop like Tidings, with the best settings that a sweep found."""
