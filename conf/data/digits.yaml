defaults: [table, _self_]
name: digits
scaling: shared  # all pixels have one unit
