//! Whose memory a view shows, which a free or a graph has to know.
//!
//! A job can only follow addresses that its validation asked a view for. So asking is what gets
//! noted, and no operation has to list its tensors.

use std::cell::Cell;
use std::fmt::Debug;
use std::panic::RefUnwindSafe;

/// The memory of a [`Buffer`](crate::Buffer).
pub(crate) trait Owner: Debug + Sync + RefUnwindSafe {
    /// The call that this thread is validating will use the memory.
    fn note_use(&self, writes: bool);

    /// The address was asked for outside a call, so any stream may use the memory.
    fn note_escape(&self);
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Origin<'a> {
    Owned {
        owner: &'a dyn Owner,
        writes: bool,
    },
    /// A slice, or raw parts.
    Foreign,
    /// Made by a validation from another view, whose use is already noted.
    Derived,
}

#[derive(Clone, Copy, PartialEq)]
enum Watch {
    Off,
    OnlyOwned,
    SomeForeign,
}

thread_local!(static WATCH: Cell<Watch> = const { Cell::new(Watch::Off) });

impl Origin<'_> {
    #[inline]
    pub fn of_raw_parts() -> Self {
        if WATCH.get() == Watch::Off { Self::Foreign } else { Self::Derived }
    }

    pub fn writable(self) -> Self {
        match self {
            Self::Owned { owner, .. } => Self::Owned { owner, writes: true },
            other => other,
        }
    }

    #[inline]
    pub fn note(self) {
        match (self, WATCH.get()) {
            (Self::Owned { owner, .. }, Watch::Off) => owner.note_escape(),
            (Self::Owned { owner, writes }, _) => owner.note_use(writes),
            (Self::Foreign, Watch::OnlyOwned) => note_foreign(),
            (Self::Foreign | Self::Derived, _) => (),
        }
    }
}

/// The call that is being watched uses memory that nothing will keep for it.
pub(crate) fn note_foreign() {
    WATCH.set(Watch::SomeForeign);
}

/// Tells the owners of the memory that `validate` takes addresses of. The flag says whether some of
/// it has no owner.
#[inline]
pub(crate) fn watch<T>(validate: impl FnOnce() -> T) -> (T, bool) {
    struct Outer(Watch);
    impl Drop for Outer {
        fn drop(&mut self) {
            WATCH.set(self.0);
        }
    }
    let _outer = Outer(WATCH.replace(Watch::OnlyOwned));
    let result = validate();
    (result, WATCH.get() == Watch::SomeForeign)
}
