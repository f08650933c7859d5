//! Quotes, escapes and variables in a Dockerfile's arguments.

use std::{cell::Cell, collections::BTreeMap, iter::Peekable, rc::Rc, str::Chars};

const MAX_DEPTH: usize = 32;
const MAX_LENGTH: usize = 1 << 20;
const MAX_USED: usize = 64 << 20;

/// How many bytes one build has copied from its variables and its shell. Without a limit, `A=$A$A` would fill the host.
#[derive(Clone, Debug, Default)]
pub(super) struct Used(Rc<Cell<usize>>);

impl Used {
    pub(super) fn add(&self, text: &str) -> Result<(), String> {
        self.0.set(self.0.get().saturating_add(text.len() + size_of::<String>()));
        match self.0.get() {
            ..=MAX_USED => Ok(()),
            _ => Err("it expands to over the limit of 64 MiB".into()),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Words {
    pub(super) escape: char,
    pub(super) variables: BTreeMap<String, String>,
    pub(super) used: Used,
}

impl Words {
    /// `text` as one word.
    pub(super) fn expand(&self, text: &str) -> Result<String, String> {
        self.word(&mut text.chars().peekable(), |_| false, 0)
    }

    /// `text` as the words between unquoted spaces.
    pub(super) fn split(&self, text: &str) -> Result<Vec<String>, String> {
        let mut rest = text.chars().peekable();
        let mut words = Vec::new();
        loop {
            while rest.next_if(|c| c.is_whitespace()).is_some() {}
            if rest.peek().is_none() {
                return Ok(words);
            }
            words.push(self.word(&mut rest, char::is_whitespace, 0)?);
        }
    }

    /// The body of a here-document, in which quotes are plain text.
    pub(super) fn substitute(&self, text: &str) -> Result<String, String> {
        let mut rest = text.chars().peekable();
        let mut out = String::new();
        while let Some(c) = rest.next() {
            match c {
                '\\' => out.push(rest.next_if(|next| matches!(next, '$' | '\\')).unwrap_or(c)),
                '$' => out += &self.variable(&mut rest, 0)?,
                _ => out.push(c),
            }
        }
        Ok(out)
    }

    fn word(
        &self,
        rest: &mut Peekable<Chars<'_>>,
        ends: fn(char) -> bool,
        depth: usize,
    ) -> Result<String, String> {
        let mut word = String::new();
        let mut quote = None;
        while let Some(c) = rest.next_if(|c| quote.is_some() || !ends(*c)) {
            match (quote, c) {
                (Some(open), _) if c == open => quote = None,
                (Some('\''), _) => word.push(c),
                (None, '\'' | '"') => quote = Some(c),
                (_, '$') => word += &self.variable(rest, depth)?,
                (None, _) if c == self.escape => word.extend(rest.next()),
                (Some(_), _) if c == self.escape => {
                    word.push(
                        rest.next_if(|next| ['"', '$', self.escape].contains(next)).unwrap_or(c),
                    );
                }
                _ => word.push(c),
            }
            if word.len() > MAX_LENGTH {
                return Err("a value is over the limit of 1 MiB".into());
            }
        }
        quote.map_or(Ok(word), |open| Err(format!("a {open} is not closed")))
    }

    /// What follows a `$`.
    fn variable(&self, rest: &mut Peekable<Chars<'_>>, depth: usize) -> Result<String, String> {
        let braced = rest.next_if_eq(&'{').is_some();
        let name: String =
            std::iter::from_fn(|| rest.next_if(|c| c.is_ascii_alphanumeric() || *c == '_'))
                .collect();
        self.variables.get(&name).into_iter().try_for_each(|value| self.used.add(value))?;
        let value = self.variables.get(&name).cloned();
        if !braced || rest.next_if_eq(&'}').is_some() {
            return Ok(if name.is_empty() { "$".into() } else { value.unwrap_or_default() });
        } else if depth >= MAX_DEPTH {
            return Err(format!("variables are nested more than {MAX_DEPTH} deep"));
        }
        let empty_is_unset = rest.next_if_eq(&':').is_some();
        let value = value.filter(|value| !(empty_is_unset && value.is_empty()));
        let operator = rest.next();
        let word = self.word(rest, |c| c == '}', depth + 1)?;
        match (operator, rest.next()) {
            (_, None) => Err(format!("${{{name} is not closed")),
            (Some('-'), _) => Ok(value.unwrap_or(word)),
            (Some('+'), _) => Ok(value.map(|_| word).unwrap_or_default()),
            (Some('?'), _) => value.ok_or_else(|| format!("{name} is not set: {word}")),
            _ => Err(format!("this form of ${{{name}...}} is not supported")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_expand_as_in_docker() {
        let words = Words {
            escape: '\\',
            variables: [("A".into(), "x y".into()), ("E".into(), "".into())].into(),
            used: Used::default(),
        };
        let text = r#"a=$A "b=${A}\"\n" 'c=$A' d\ e=\$A ${E:-1}${E-2}${N-${A:+3}} 5$ $N"#;
        assert_eq!(
            words.split(text).unwrap(),
            ["a=x y", "b=x y\"\\n", "c=$A", "d e=$A", "13", "5$", ""]
        );
        for (bad, cause) in [
            ("\"open", "a \" is not closed"),
            ("${A", "${A is not closed"),
            ("${A#x}", "is not supported"),
            ("${N:?needed}", "N is not set: needed"),
            (&"${N-".repeat(100_000), "nested more than"),
        ] {
            assert!(words.expand(bad).unwrap_err().contains(cause), "{bad:.20}");
        }
        let large = Words { variables: [("A".into(), "a".repeat(1 << 20))].into(), ..words };
        assert!(large.substitute(&"$A".repeat(100_000)).unwrap_err().contains("64 MiB"));
    }
}
