//! Waiters in arrival order. Joining, leaving and finding the next deadline take constant time.

use std::ops::{Index, IndexMut};

use slab::Slab;

use super::{Caller, Refusal, SlotId, Time};

pub(crate) type WaiterId = u32;

/// What a caller asks for.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(crate) caller: Caller,
    pub(crate) patience: Patience,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Patience {
    /// For `acquire_timeout`. These expire in queue order, so the pool's timer serves them all.
    Default,
    /// Until the caller's own timer says otherwise.
    OwnTimer,
    /// For a check or one dial, but not for another borrower.
    NoQueueing,
}

/// A caller's place in line. It is kept when a connection proves unfit in mid hand-over.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(super) ticket: u64,
    pub(super) arrived: Time,
}

impl Place {
    pub(crate) fn ticket(self) -> u64 {
        self.ticket
    }
}

pub(super) enum Status<C, W> {
    Waiting(Option<W>),
    Served(Grant<C>),
    Refused(Refusal),
}

/// A connection that is set aside for a waiter who has yet to wake.
pub(super) struct Grant<C> {
    pub(super) slot: SlotId,
    pub(super) connection: C,
    /// It came straight from a dial, a check or a reset.
    pub(super) vetted: bool,
}

pub(super) struct Waiter<C, W> {
    pub(super) request: Request,
    pub(super) place: Place,
    pub(super) status: Status<C, W>,
    before: Option<WaiterId>,
    after: Option<WaiterId>,
}

/// Only waiters that are still `Waiting` are in line. The others stay until their callers wake.
pub(super) struct Queue<C, W> {
    len: usize,
    first: Option<WaiterId>,
    last: Option<WaiterId>,
    /// The oldest in line that has no timer of its own.
    first_timed: Option<WaiterId>,
    waiters: Slab<Waiter<C, W>>,
}

impl<C, W> Queue<C, W> {
    pub(super) fn new() -> Self {
        Self {
            len: 0,
            first: None,
            last: None,
            first_timed: None,
            waiters: Slab::new(),
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn first(&self) -> Option<WaiterId> {
        self.first
    }

    pub(super) fn first_timed(&self) -> Option<WaiterId> {
        self.first_timed
    }

    pub(super) fn in_line(&self) -> impl Iterator<Item = WaiterId> {
        std::iter::successors(self.first, |&id| self[id].after)
    }

    #[inline]
    pub(super) fn join(&mut self, request: Request, place: Place, waker: Option<W>) -> WaiterId {
        let id = self.waiters.insert(Waiter {
            request,
            place,
            status: Status::Waiting(waker),
            before: None,
            after: None,
        }) as WaiterId;
        // Whoever comes back with an old ticket belongs near the front.
        let is_later = |other: &WaiterId| self[*other].place.ticket > place.ticket;
        let after = match self.last {
            Some(last) if is_later(&last) => self.in_line().find(is_later),
            _ => None,
        };
        if request.patience != Patience::OwnTimer && self.first_timed.is_none_or(|t| is_later(&t)) {
            self.first_timed = Some(id);
        }
        let before = after.map_or(self.last, |after| self[after].before);
        self.link(before, Some(id));
        self.link(Some(id), after);
        self.len += 1;
        id
    }

    /// Takes a waiter out of line with its answer, and returns its waker.
    #[inline]
    pub(super) fn answer(&mut self, id: WaiterId, answer: Status<C, W>) -> Option<W> {
        self.unlink(id);
        match std::mem::replace(&mut self[id].status, answer) {
            Status::Waiting(waker) => waker,
            _ => unreachable!("only a waiter in line is answered"),
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, id: WaiterId) -> Waiter<C, W> {
        if matches!(self[id].status, Status::Waiting(_)) {
            self.unlink(id);
        }
        self.waiters.remove(id as usize)
    }

    /// Gives back the memory of a crowd that has gone.
    pub(super) fn trim(&mut self) {
        if self.waiters.is_empty() && self.waiters.capacity() > 1024 {
            self.waiters = Slab::new();
        }
    }

    #[inline]
    fn unlink(&mut self, id: WaiterId) {
        let (before, after) = (self[id].before, self[id].after);
        self.link(before, after);
        self.len -= 1;
        if self.first_timed == Some(id) {
            self.first_timed = std::iter::successors(after, |&id| self[id].after)
                .find(|&id| self[id].request.patience != Patience::OwnTimer);
        }
    }

    #[inline]
    fn link(&mut self, before: Option<WaiterId>, after: Option<WaiterId>) {
        match before {
            Some(before) => self[before].after = after,
            None => self.first = after,
        }
        match after {
            Some(after) => self[after].before = before,
            None => self.last = before,
        }
    }
}

impl<C, W> Index<WaiterId> for Queue<C, W> {
    type Output = Waiter<C, W>;

    #[inline]
    fn index(&self, id: WaiterId) -> &Waiter<C, W> {
        &self.waiters[id as usize]
    }
}

impl<C, W> IndexMut<WaiterId> for Queue<C, W> {
    #[inline]
    fn index_mut(&mut self, id: WaiterId) -> &mut Waiter<C, W> {
        &mut self.waiters[id as usize]
    }
}
