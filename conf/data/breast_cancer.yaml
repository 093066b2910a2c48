defaults: [table, _self_]
name: breast_cancer
