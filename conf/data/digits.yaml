defaults: [table, _self_]
name: digits
