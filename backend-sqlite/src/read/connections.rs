//! The connections that a pool's reads run on.
//!
//! The core admits `max_size` reads, but most of them wait for a thread. So a read takes a
//! connection only when it starts, and takes the one that was used last. A few warm connections then
//! serve any number of quick reads, and more are opened only while slow ones overlap. Whoever has or
//! opens a connection holds a permit of the core's, so there are never more than `max_size`.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::connect::{Opened, Role};
use crate::database::Database;
use crate::native::{Control, failure};
use crate::{ErrorKind, Result};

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
    returned: Condvar,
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
    /// Reads that could open no connection, and wait for one.
    waiting: usize,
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
    pub(super) fn take(&self, database: &Database) -> Result<Box<Reader>> {
        let mut stack = self.stack.lock();
        match stack.idle.pop() {
            Some(reader) if self.is_current(&reader) => Ok(reader),
            retired => {
                stack.idle.extend(retired);
                self.take_slowly(database, stack)
            }
        }
    }

    #[cold]
    fn take_slowly(
        &self,
        database: &Database,
        mut stack: MutexGuard<'_, Stack>,
    ) -> Result<Box<Reader>> {
        let patience = database.config.acquire_timeout;
        let deadline = Instant::now() + patience;
        loop {
            stack.close_where(database, |reader| !self.is_current(reader));
            if let Some(reader) = stack.idle.pop() {
                return Ok(reader);
            }
            let left = deadline.saturating_duration_since(Instant::now());
            let error = match self.open(database, &mut stack, left) {
                Ok(reader) => return Ok(reader),
                Err(error) => error,
            };
            // Short of descriptors or memory, the reads take turns on the connections that there are.
            let may_wait = error.kind() == ErrorKind::Unavailable && stack.open > 0;
            let gave_up = |stack: &mut MutexGuard<'_, Stack>| {
                stack.waiting += 1;
                let waited = self.returned.wait_until(stack, deadline);
                stack.waiting -= 1;
                waited.timed_out()
            };
            if !may_wait || stack.idle.is_empty() && gave_up(&mut stack) {
                return Err(error);
            }
        }
    }

    #[inline]
    pub(super) fn put(&self, database: &Database, reader: Box<Reader>) {
        let mut stack = self.stack.lock();
        if self.is_current(&reader) {
            stack.idle.push(reader);
        } else {
            stack.close(database, *reader);
        }
        if stack.waiting > 0 {
            self.returned.notify_one();
        }
    }

    pub(super) fn close(&self, database: &Database, reader: Box<Reader>) {
        self.stack.lock().close(database, *reader);
        self.returned.notify_one();
    }

    #[inline]
    pub(super) fn end_unwanted_snapshots(&self, database: &Database) {
        if self.queued.load(SeqCst) == 0 {
            let is_stuck = |r: &mut Reader| r.snapshot.is_some() && r.end_snapshot().is_err();
            self.stack.lock().close_where(database, is_stuck);
        }
    }

    /// Opens one more if there are fewer than `min_size`, or none. The caller holds a permit.
    pub(super) fn fill(&self, database: &Database) -> Result<()> {
        let mut stack = self.stack.lock();
        if stack.open < database.config.min_size.max(1) {
            let reader = self.open(database, &mut stack, database.dial_patience())?;
            drop(stack);
            self.put(database, reader);
        }
        Ok(())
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

    fn open(
        &self,
        database: &Database,
        stack: &mut MutexGuard<'_, Stack>,
        patience: Duration,
    ) -> Result<Box<Reader>> {
        let generation = self.generation.load(SeqCst);
        stack.open += 1;
        let opened = MutexGuard::unlocked(stack, || database.open(Role::Reader, patience));
        stack.open -= usize::from(opened.is_err());
        Ok(Box::new(Reader {
            opened: opened?,
            snapshot: None,
            generation,
        }))
    }

    #[inline]
    fn is_current(&self, reader: &Reader) -> bool {
        reader.generation == self.generation.load(SeqCst)
    }
}

impl Stack {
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
