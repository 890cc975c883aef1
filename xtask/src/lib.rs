//! Launches the project's demo, tests, simulation and benchmarks.
