//! Results that a thread keeps, so that a repeated call skips the work and takes no lock.

use std::cell::RefCell;
use std::convert::Infallible;
use std::hash::Hash;
use std::thread::LocalKey;

use rustc_hash::FxHashMap;

/// Bounds the memory of a thread that meets ever new sizes or addresses.
const MOST_ENTRIES: usize = 2048;

pub(crate) struct Memo<K, V>(RefCell<FxHashMap<K, V>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<K: Eq + Hash, V: Copy> Memo<K, V> {
    /// Also works while the thread ends, when its memo is already gone.
    pub fn get_or_make(memo: &'static LocalKey<Self>, key: K, make: impl FnOnce() -> V) -> V {
        let Ok(value) = Self::get_or_try(memo, key, || Ok::<_, Infallible>(make()));
        value
    }

    /// A failure is not kept.
    pub fn get_or_try<E>(
        memo: &'static LocalKey<Self>,
        key: K,
        make: impl FnOnce() -> Result<V, E>,
    ) -> Result<V, E> {
        if let Ok(Some(value)) = memo.try_with(|memo| memo.0.borrow().get(&key).copied()) {
            return Ok(value);
        }
        let value = make()?;
        let _ = memo.try_with(|memo| {
            let mut entries = memo.0.borrow_mut();
            if entries.capacity() == 0 {
                // Growing later would allocate in a call that is otherwise warm.
                entries.reserve(MOST_ENTRIES);
            } else if entries.len() == MOST_ENTRIES {
                entries.clear();
            }
            entries.insert(key, value);
        });
        Ok(value)
    }
}
