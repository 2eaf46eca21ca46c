//! What the simulator reports when a kernel or its host breaks a rule.

use std::fmt;

/// The class of rule that was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// PTX that the simulator does not model.
    Unsupported,
    /// An access outside every allocation, or outside the block's shared memory.
    OutOfBounds,
    /// An address that lacks the alignment its instruction needs.
    Misaligned,
    /// No thread can make progress.
    Deadlock,
    /// An access that lacks the fence or wait that would order it.
    Race,
    /// An instruction used in a way that the ISA leaves undefined.
    Undefined,
    /// The kernel executed `trap`.
    Trap,
    /// A driver call whose arguments the real driver refuses.
    InvalidCall,
}

/// A broken rule, with the thread and source line that broke it.
#[derive(Clone, Debug)]
pub struct Fault(Box<(FaultKind, String)>);

pub(crate) type Result<T> = std::result::Result<T, Fault>;

impl Fault {
    #[cold]
    pub(crate) fn new(kind: FaultKind, message: String) -> Self {
        Self(Box::new((kind, message)))
    }

    /// The class of rule that was broken.
    pub fn kind(&self) -> FaultKind {
        self.0.0
    }

    /// Adds a line that says where the fault happened.
    pub(crate) fn with_note(mut self, note: impl fmt::Display) -> Self {
        self.0.1 = format!("{}\n  {note}", self.0.1);
        self
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind() {
            FaultKind::Unsupported => "unsupported PTX",
            FaultKind::OutOfBounds => "out of bounds",
            FaultKind::Misaligned => "misaligned",
            FaultKind::Deadlock => "deadlock",
            FaultKind::Race => "race",
            FaultKind::Undefined => "undefined behaviour",
            FaultKind::Trap => "trap",
            FaultKind::InvalidCall => "invalid driver call",
        };
        write!(f, "{kind}: {}", self.0.1)
    }
}

impl std::error::Error for Fault {}

macro_rules! fault {
    ($kind:ident, $($message:tt)+) => {
        $crate::fault::Fault::new($crate::fault::FaultKind::$kind, format!($($message)+))
    };
}

macro_rules! bail {
    ($($fault:tt)+) => { return Err($crate::fault::fault!($($fault)+)) };
}

macro_rules! ensure {
    ($rule:expr, $($fault:tt)+) => {
        if !$rule {
            $crate::fault::bail!($($fault)+);
        }
    };
}

pub(crate) use {bail, ensure, fault};
