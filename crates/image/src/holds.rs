//! Who is using what, by name, for as long as this agent runs.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, Weak},
};

use base::lock;

/// All who hold one name share it, so its lock can give them turns.
pub type Held = Arc<Mutex<()>>;

type Table = HashMap<String, Weak<Mutex<()>>>;

#[derive(Default)]
pub struct Holds(Mutex<Table>);

/// The names that were held at one moment. Nobody can take a hold while this lives.
pub struct Frozen<'a>(MutexGuard<'a, Table>);

impl Holds {
    pub fn take(&self, name: &str) -> Held {
        let Frozen(mut table) = self.freeze();
        let held = table.get(name).and_then(Weak::upgrade).unwrap_or_default();
        table.insert(name.into(), Arc::downgrade(&held));
        held
    }

    /// A holder lets go only after it has recorded its use, so records are to be read after this.
    pub fn freeze(&self) -> Frozen<'_> {
        let mut table = lock(&self.0);
        table.retain(|_, held| held.strong_count() > 0);
        Frozen(table)
    }
}

impl Frozen<'_> {
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_held_until_its_last_holder_has_let_go_before_the_freeze() {
        let holds = Holds::default();
        let (first, second) = (holds.take("a"), holds.take("a"));
        assert!(Arc::ptr_eq(&first, &second));
        drop(first);
        let frozen = holds.freeze();
        drop(second);
        assert!(frozen.has("a") && !frozen.has("b"));
        drop(frozen);
        assert!(!holds.freeze().has("a"));
    }
}
