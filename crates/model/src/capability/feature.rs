//! The extensions that the agent earns by self-tests, after the node is ready.

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    /// Keeping a sandbox's files.
    Files,
    /// Keeping its memory too.
    Memory,
    /// Request rules and injected headers.
    Inspection,
}

impl Feature {
    pub const ALL: [Self; 3] = [Self::Files, Self::Memory, Self::Inspection];

    /// Of its capability, after the domain.
    pub fn name(self) -> &'static str {
        match self {
            Self::Files => "rootfs-snapshot",
            Self::Memory => "checkpoint",
            Self::Inspection => "request-inspection",
        }
    }
}
