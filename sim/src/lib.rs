//! Deterministic fault simulation of the pool.
