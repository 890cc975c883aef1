//! Throwaway servers, a fault relay and the conformance suite.
