//! Rules are stored as a person writes them.

/// The conversions that `#[serde(try_from = "String", into = "String")]` needs.
macro_rules! stored_as_text {
    ($rule:ty) => {
        impl TryFrom<String> for $rule {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }

        impl From<$rule> for String {
            fn from(rule: $rule) -> Self {
                rule.to_string()
            }
        }
    };
}

pub(super) use stored_as_text;
