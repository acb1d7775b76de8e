//! What people type, and text that is shown back to them.

pub mod document;
pub mod quantity;
pub mod signal;
pub mod text;
