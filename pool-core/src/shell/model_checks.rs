pub(super) use parking_lot::Mutex;
