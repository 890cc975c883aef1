//! The connections that a pool's reads run on.
//!
//! The core admits `max_size` reads, but most of them wait for a thread. So a read takes a
//! connection only when it starts, and takes the one that was used last. A few warm connections then
//! serve any number of quick reads, and more are opened only while slow ones overlap. One is opened
//! only for a read that has a permit of the core's and finds none idle, so there are never more than
//! `max_size`.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::LONGEST_SHARING;
use crate::connect::{Opened, Role};
use crate::database::Database;
use crate::native::{Control, failure};
use crate::workers::chores;
use crate::{Error, ErrorKind, Result};

/// Between two tries to open a connection for reads that wait.
const REOPEN_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Reader {
    pub(super) opened: Opened,
    /// When its transaction began, if that is open and may be shared.
    pub(super) snapshot: Option<Instant>,
    generation: usize,
}

impl Reader {
    /// Fails unless that has freed every lock.
    #[inline]
    pub(super) fn end_snapshot(&mut self) -> rusqlite::Result<()> {
        self.snapshot = None;
        self.opened.native.run(Control::Commit)?;
        match self.opened.native.is_engaged() {
            true => Err(failure(
                rusqlite::ffi::SQLITE_LOCKED,
                "a leaked blob holds a lock",
            )),
            false => Ok(()),
        }
    }
}

#[derive(Default)]
pub(crate) struct Connections {
    /// Never locked on an async thread.
    stack: Mutex<Stack>,
    changed: Condvar,
    /// Reads that have a permit, and wait for a thread.
    queued: AtomicUsize,
    /// A connection of an earlier one serves no more reads.
    generation: AtomicUsize,
}

#[derive(Default)]
struct Stack {
    #[expect(
        clippy::vec_box,
        reason = "a reader is large, and moves twice for each read"
    )]
    idle: Vec<Box<Reader>>,
    /// Idle, in use or being opened.
    open: usize,
    /// Reads that have found none idle.
    waiting: usize,
    /// Whether one is being opened for them.
    is_growing: bool,
    /// When that last failed, and why.
    failure: Option<(Instant, Error)>,
}

impl Connections {
    #[inline]
    pub(super) fn enqueue(&self) {
        self.queued.fetch_add(1, SeqCst);
    }

    /// [`end_unwanted_snapshots`](Self::end_unwanted_snapshots) must follow, after the read.
    #[inline]
    pub(super) fn dequeue(&self) {
        self.queued.fetch_sub(1, SeqCst);
    }

    #[inline]
    pub(super) fn take(&self, database: &Arc<Database>) -> Result<Box<Reader>> {
        let mut stack = self.stack.lock();
        match stack.idle.pop() {
            Some(reader) if self.is_current(&reader) => Ok(reader),
            retired => {
                stack.idle.extend(retired);
                self.wait(database, stack)
            }
        }
    }

    /// Has one more opened, and takes whichever is idle first.
    #[cold]
    fn wait(
        &self,
        database: &Arc<Database>,
        mut stack: MutexGuard<'_, Stack>,
    ) -> Result<Box<Reader>> {
        let began = Instant::now();
        loop {
            stack.close_where(database, |reader| !self.is_current(reader));
            if let Some(reader) = stack.idle.pop() {
                return Ok(reader);
            }
            let failure = stack.failure.as_ref().filter(|(at, _)| *at >= began);
            let is_late = began.elapsed() >= database.config.acquire_timeout;
            match failure {
                Some((_, error)) if is_late || stack.is_hopeless(error) => {
                    return Err(error.clone());
                }
                None if is_late => return Err(database.locked()),
                _ => {}
            }
            let is_due = failure.is_none_or(|(at, _)| at.elapsed() >= REOPEN_PAUSE);
            if is_due && !mem::replace(&mut stack.is_growing, true) {
                stack.open += 1;
                let database = Arc::clone(database);
                MutexGuard::unlocked(&mut stack, || {
                    chores().push(move || database.readers.grow(&database))
                });
                continue;
            }
            stack.waiting += 1;
            self.changed.wait_for(&mut stack, REOPEN_PAUSE);
            stack.waiting -= 1;
        }
    }

    fn grow(&self, database: &Database) {
        let failure = self.open(database).err();
        let mut stack = self.stack.lock();
        stack.is_growing = false;
        stack.failure = failure.map(|error| (Instant::now(), error));
        self.changed.notify_all();
    }

    #[inline]
    pub(super) fn put(&self, database: &Database, reader: Box<Reader>) {
        let mut stack = self.stack.lock();
        // While reads keep coming, nothing else ends the snapshot of one that lies below the others.
        if let Some(newest) = reader.snapshot {
            stack.end_snapshots(database, |began| began + LONGEST_SHARING < newest);
        }
        if self.is_current(&reader) {
            stack.idle.push(reader);
        } else {
            stack.close(database, *reader);
        }
        if stack.waiting > 0 {
            self.changed.notify_one();
        }
    }

    pub(super) fn close(&self, database: &Database, reader: Box<Reader>) {
        self.stack.lock().close(database, *reader);
    }

    #[inline]
    pub(super) fn end_unwanted_snapshots(&self, database: &Database) {
        if self.queued.load(SeqCst) == 0 {
            self.stack.lock().end_snapshots(database, |_| true);
        }
    }

    /// Opens one more if there are fewer than `min_size`, or none. The caller holds a permit.
    pub(super) fn fill(&self, database: &Database) -> Result<()> {
        let mut stack = self.stack.lock();
        if stack.open >= database.config.min_size.max(1) {
            return Ok(());
        }
        stack.open += 1;
        drop(stack);
        self.open(database)
    }

    /// Waits for a connection that is being opened, which then closes if it is retired.
    pub(crate) fn settle(&self) {
        self.changed
            .wait_while(&mut self.stack.lock(), |stack| stack.is_growing);
    }

    /// No connection that is open now serves a later read.
    pub(crate) fn retire(&self) {
        self.generation.fetch_add(1, SeqCst);
    }

    pub(crate) fn close_retired(&self, database: &Database) {
        (self.stack.lock()).close_where(database, |reader| !self.is_current(reader));
    }

    /// Closes the connections beyond `min_size`, and frees the pages of the others.
    pub(crate) fn shrink(&self, database: &Database) {
        let mut stack = self.stack.lock();
        let mut spare = stack.open.saturating_sub(database.config.min_size.max(1));
        stack.close_where(database, |reader| {
            reader.opened.native.release_memory();
            let closes = spare > 0;
            spare -= usize::from(closes);
            closes
        });
    }

    /// Opens one that is already counted, and leaves it idle.
    fn open(&self, database: &Database) -> Result<()> {
        let generation = self.generation.load(SeqCst);
        let opened = database.open(Role::Reader);
        let opened = opened.inspect_err(|_| self.stack.lock().open -= 1)?;
        let snapshot = None;
        self.put(
            database,
            Box::new(Reader {
                opened,
                snapshot,
                generation,
            }),
        );
        Ok(())
    }

    #[inline]
    fn is_current(&self, reader: &Reader) -> bool {
        reader.generation == self.generation.load(SeqCst)
    }
}

impl Stack {
    /// Otherwise the reads take turns on the connections that there are, or wait out a shortage.
    fn is_hopeless(&self, failure: &Error) -> bool {
        match failure.kind() {
            ErrorKind::Rejected => true,
            ErrorKind::Unavailable => false,
            _ => self.open == usize::from(self.is_growing),
        }
    }

    #[inline]
    fn end_snapshots(&mut self, database: &Database, is_over: impl Fn(Instant) -> bool) {
        self.close_where(database, |reader| {
            reader.snapshot.is_some_and(&is_over) && reader.end_snapshot().is_err()
        });
    }

    fn close(&mut self, database: &Database, reader: Reader) {
        self.open -= 1;
        database.close(reader.opened);
    }

    /// Looks at the least recently used first.
    #[inline]
    fn close_where(&mut self, database: &Database, mut closes: impl FnMut(&mut Reader) -> bool) {
        for reader in self.idle.extract_if(.., |reader| closes(reader)) {
            self.open -= 1;
            database.close(reader.opened);
        }
    }
}
