//! Makes pools that have gone quiet give back their memory.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{mem, thread};

use millpond_core::PerProcess;
use parking_lot::Mutex;

use crate::database::Database;
use crate::workers::chores;

/// A pool that nobody has used from one sweep to the next is quiet.
const SWEEP: Duration = Duration::from_secs(2);

const SHRUNK: u8 = 0;
/// Each sweep counts down by one.
const USED: u8 = 2;

/// Whether a pool is watched, and has been used since the last sweep.
#[derive(Default)]
pub(crate) struct Usage(AtomicU8);

/// `None` while no sweeps are running.
fn watched() -> &'static Mutex<Option<Vec<Weak<Database>>>> {
    static WATCHED: PerProcess<Mutex<Option<Vec<Weak<Database>>>>> = PerProcess::new();
    WATCHED.cell().get_or_init(Mutex::default)
}

impl Database {
    #[inline]
    pub(crate) fn note_use(self: &Arc<Self>) {
        let Usage(usage) = &self.usage;
        if usage.load(Relaxed) != USED && usage.swap(USED, Relaxed) == SHRUNK {
            let mut watched = watched().lock();
            let was_sweeping = watched.is_some();
            watched.get_or_insert_default().push(Arc::downgrade(self));
            drop(watched);
            if !was_sweeping {
                chores().push(sweep);
            }
        }
    }
}

/// Ends once every pool is quiet.
fn sweep() {
    loop {
        thread::sleep(SWEEP);
        let mut pools = watched().lock().as_mut().map(mem::take).unwrap_or_default();
        pools.retain(|pool| {
            let Some(database) = pool.upgrade() else {
                return false;
            };
            let is_used = database.usage.0.fetch_sub(1, Relaxed) == USED;
            if !is_used {
                database.readers.shrink(&database);
                for writer in database.writers() {
                    writer
                        .session
                        .try_lock()
                        .inspect(|session| session.shrink());
                }
            }
            is_used
        });
        let mut watched = watched().lock();
        pools.extend(watched.take().into_iter().flatten());
        if pools.is_empty() {
            return;
        }
        *watched = Some(pools);
    }
}
