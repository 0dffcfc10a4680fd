"""The stages of a build, as functions of arrays without I/O. `results` defines their terms and outputs."""
