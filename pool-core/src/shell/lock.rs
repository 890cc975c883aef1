//! The mutex around the state machine.

use std::cell::Cell;
use std::time::{Duration, Instant};

use spin::mutex::{SpinMutex, SpinMutexGuard};

/// About as long as a step takes.
const SHORTEST_PAUSE: Duration = Duration::from_nanos(250);
const LONGEST_PAUSE: Duration = Duration::from_micros(32);
/// A thread that collides again this soon is doing little besides using the pool.
const SOON: Duration = Duration::from_micros(5);

thread_local! {
    /// When this thread's last pause ended, and how long it was.
    static LAST_PAUSE: Cell<Option<(Instant, Duration)>> = const { Cell::new(None) };
}

/// A mutex whose loser stands back, for longer each time that it soon collides again.
///
/// A step costs less than moving its cache lines to another core. So when the lock is the
/// bottleneck, cores do better to take turns of many steps than to alternate. A service that runs
/// queries collides rarely, and pays only the shortest pause. Nobody is parked on it, so
/// unlocking is a plain store, which saves an eighth of a loan's cost.
#[repr(align(128))]
pub(super) struct Lock<T> {
    mutex: SpinMutex<T>,
    #[cfg(test)]
    gate: super::model_checks::Gate,
}

impl<T> Lock<T> {
    pub(super) fn new(value: T) -> Self {
        Self {
            mutex: SpinMutex::new(value),
            #[cfg(test)]
            gate: super::model_checks::Gate::new(),
        }
    }

    #[inline(always)]
    pub(super) fn with<R>(&self, step: impl FnOnce(&mut T) -> R) -> R {
        #[cfg(test)]
        let _turn = self.gate.enter();
        let guard = self.mutex.try_lock();
        step(&mut guard.unwrap_or_else(|| self.lock_after_pause()))
    }

    #[cold]
    fn lock_after_pause(&self) -> SpinMutexGuard<'_, T> {
        let began = Instant::now();
        let pause = match LAST_PAUSE.get() {
            Some((ended, pause)) if began - ended < SOON => LONGEST_PAUSE.min(pause * 2),
            _ => SHORTEST_PAUSE,
        };
        while began.elapsed() < pause {
            std::hint::spin_loop();
        }
        LAST_PAUSE.set(Some((began + pause, pause)));
        let mut tries = 0;
        loop {
            if let Some(guard) = self.mutex.try_lock() {
                return guard;
            }
            // A holder that takes this long has lost its core, perhaps to this thread.
            match tries {
                ..8 => (0..1 << (tries / 2)).for_each(|_| std::hint::spin_loop()),
                8..16 => std::thread::yield_now(),
                _ => std::thread::sleep(LONGEST_PAUSE),
            }
            tries += 1;
        }
    }
}
