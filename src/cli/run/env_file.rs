//! A file of variables, as Docker reads one: a value is all that follows the `=`, quotes included. Pure.

use base::text::quoted;

/// A name alone takes the value that `inherited` gives, or is left out.
pub fn parse(
    text: &str,
    inherited: impl Fn(&str) -> Option<String>,
) -> Result<Vec<(String, String)>, String> {
    // A lone CR ends a line too, since some editors save that.
    let (text, mut variables) = (text.replace("\r\n", "\n"), Vec::new());
    for (number, line) in (1..).zip(text.split(['\n', '\r']).map(str::trim_start)) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let (name, value) =
            line.split_once('=').map_or((line.trim_end(), None), |(name, value)| (name, Some(value)));
        if name.is_empty() || name.contains(|c: char| c.is_whitespace() || c.is_control() || c == '\u{feff}')
        {
            // A line with no `=` may be the rest of a secret.
            let shown = value.map(|_| format!("{} is not a name; ", quoted(name))).unwrap_or_default();
            return Err(format!(
                "line {number}: {shown}write NAME=VALUE on one line, with no `export` and no space before the ="
            ));
        }
        variables
            .extend(value.map(String::from).or_else(|| inherited(name)).map(|value| (name.into(), value)));
    }
    Ok(variables)
}

#[cfg(test)]
mod tests {
    fn parse(text: &str) -> Result<Vec<String>, String> {
        let variables = super::parse(text, |name| (name == "HERE").then(|| "here".into()))?;
        Ok(variables.iter().map(|(name, value)| format!("{name}={value}")).collect())
    }

    #[test]
    fn values_are_literal_and_any_line_ending_will_do() {
        for ending in ["\n", "\r\n", "\r"] {
            let text = ["# note", "", "  A=\"x\" # y=", "B=", "HERE ", "ABSENT"].join(ending);
            assert_eq!(parse(&text).unwrap(), ["A=\"x\" # y=", "B=", "HERE=here"]);
        }
    }

    #[test]
    fn a_line_for_a_shell_is_refused_by_its_number() {
        assert!(
            ["\nexport A=1", "\nA = 1", "\n=1", "\r\na b"]
                .iter()
                .all(|text| parse(text).unwrap_err().starts_with("line 2: "))
        );
    }
}
