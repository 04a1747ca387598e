"""The intermediate representation: values, fusion and arena planning. Loads without torch."""
